// The program, as a user runs it.
#include <gmock/gmock.h>

#include <cstdlib>
#include <iterator>
#include <numeric>
#include <sstream>

#include "base/json.h"
#include "blob_encoder/known_setup.h"
#include "launch/process.h"

namespace blob::test {
namespace {

using collectives::detail::Process;

class BlobCommand : public testing::Test {
 protected:
  BlobCommand() {
    folder_.write("g1", known_g1(8));
    folder_.write("payload", payload_);
  }

  /// Returns its exit status.
  int run(const std::string& arguments, std::vector<std::string> command = {}) {
    command.insert(command.end(), {"env", "XDG_CACHE_HOME=" + folder_.path(), BLOB_ENCODER_PROGRAM});
    std::istringstream words(arguments);
    std::copy(std::istream_iterator<std::string>(words), {}, std::back_inserter(command));
    Process process(command, folder_.path());
    const int status = process.wait();
    out_ = process.out();
    err_ = process.err();
    return status;
  }

  void expect_refused(const std::string& arguments, const std::string& reason) {
    folder_.write("out", "precious");
    EXPECT_EQ(run(arguments + " --output out"), 2) << arguments;
    EXPECT_THAT(err_, testing::HasSubstr(reason));
    EXPECT_EQ(folder_.read("out"), "precious");
  }

  std::string field(const std::string& name) const {
    return collectives::detail::JsonValue::parse(out_)[name].text();
  }

  const collectives::detail::Scratch folder_;
  Random random_{10};
  const std::string payload_ = random_bytes(random_, 200);
  const std::string encode_ = "encode payload --g1 g1 --frames 8 --frame-length 2";
  std::string out_;
  std::string err_;
};

TEST_F(BlobCommand, EncodesAndDecodesInEitherForm) {
  for (const std::string form : {" --form evaluations", ""}) {
    ASSERT_EQ(run(encode_ + " --output frames --json" + form), 0) << err_;
    const std::string check = " --g1 g1 --commitment " + field("commitment").append(form);
    ASSERT_EQ(run("decode frames --frames 8 --use 1-2,5,7 --output back" + check), 0) << err_;
    EXPECT_EQ(folder_.read("back"), payload_);
  }
  EXPECT_EQ(folder_.read("frames"), encode_slowly(payload_, {8, 2}).frames);
}

TEST_F(BlobCommand, EncodesABatchUnderALauncher) {
  folder_.write("a\"b", "short");
  ASSERT_EQ(run(encode_ + " a\"b --output new/folder --json", {COLLECTIVES_PROGRAM, "run", "-n", "2", "--"}),
            0)
      << err_;
  EXPECT_EQ(folder_.read("new/folder/payload.frames"), encode_slowly(payload_, {8, 2}).frames);
  EXPECT_EQ(folder_.read("new/folder/a\"b.frames"), encode_slowly("short", {8, 2}).frames);
  EXPECT_EQ(collectives::detail::JsonValue::parse(out_)["blobs"].items().at(1)["payload"].text(), "a\"b");
}

TEST_F(BlobCommand, KeepsItsTableAndMakesADamagedOneAgain) {
  namespace fs = std::filesystem;
  ASSERT_EQ(run(encode_ + " --output first"), 0) << err_;
  const fs::path table = fs::directory_iterator(folder_ / "collectives/blob_encoder")->path();
  const std::string kept = collectives::detail::read_file(table);
  fs::create_hard_link(table, folder_ / "link");
  ASSERT_EQ(run(encode_ + " --output second"), 0) << err_;
  EXPECT_TRUE(fs::equivalent(table, folder_ / "link")) << "the table was made again";
  folder_.write("link", std::string(kept).replace(70, 4, "rust"));
  ASSERT_EQ(run(encode_ + " --output third"), 0) << err_;
  EXPECT_EQ(collectives::detail::read_file(table), kept);
  EXPECT_TRUE(folder_.read("second") == folder_.read("first") &&
              folder_.read("third") == folder_.read("first"));
}

TEST_F(BlobCommand, RefusesWhatItCannotEncode) {
  const std::string shape = " --frames 8 --frame-length 2";
  folder_.write("short", known_g1(7));
  folder_.write("off", known_g1(5) + '\x80' + std::string(30, '\0') + '\4' + known_g1(2));
  folder_.write("late", known_g1(9).substr(32));
  folder_.write("outside", known_g2(7) + '\x80' + std::string(62, '\0') + '\1');
  expect_refused("encode payload --g1 short" + shape, "the setup is too short: it has 7 G1 points");
  expect_refused("encode payload --g1 off" + shape, "off: point 5 is not on the curve");
  expect_refused("encode payload --g1 late" + shape, "point 0 is not the generator");
  expect_refused("encode payload --g1 payload" + shape, "not whole G1 points");
  expect_refused(encode_ + " --g2 outside", "outside the group G2");
  expect_refused("encode nothing --g1 g1" + shape, "nothing: cannot open it");
  expect_refused("encode /proc/version --g1 g1" + shape, "more than the 0 bytes");
  folder_.write("second", "text");
  expect_refused(encode_ + " second", "out: cannot make it a folder");
  expect_refused(encode_ + " -xy", "there is no option -x");
  expect_refused("encode out --g1 g1" + shape, "both an input and an output");
  expect_refused("encode payload --g1 g1 --frames 6 --frame-length 2",
                 "--frames is 6, but must be a power of two");
  expect_refused("encode payload --g1 g1 --frames 2 --frame-length 2", "2 frames of 2 are too few");
  expect_refused("encode payload --g1 g1 --frames 65536 --frame-length 512", "at most 16777216");
  expect_refused(encode_ + " --use 1", "encode has no option --use");
  expect_refused(encode_ + " ./payload", "two payloads would both be written");
  EXPECT_EQ(run(encode_ + " --output no/folder"), 2);
}

TEST_F(BlobCommand, RefusesWhatItCannotDecode) {
  const EncodedBlob blob = encode_slowly(payload_, {8, 2});
  folder_.write("frames", blob.frames);
  folder_.write("large", std::string(blob.frames).replace(96 + 64, 1, "\xFF"));
  folder_.write("damaged", std::string(blob.frames).replace(96 + 90, 2, "no"));
  const std::string check = " --g1 g1 --commitment " + to_hex(blob.commitments.commitment);
  expect_refused("decode frames --frames 8 --use 0-2", "too few frames (3 of 8)");
  expect_refused("decode frames --frames 8 --use 0-7 --form evaluations", "no payload in this --form");
  expect_refused("decode frames --frames 8 --use 3-8", "--use");
  expect_refused("decode frames --frames 16 --use 0-7", "are not 16 frames");
  expect_refused("decode large --frames 8 --use 0-3", "symbol 1 of frame 1 is not below the field's order");
  expect_refused("decode damaged --frames 8 --use 0-4", "or one is damaged");
  folder_.write("other", encode_slowly(payload_ + "more", {8, 2}).frames);
  expect_refused("decode other --frames 8 --use 0-3" + check, "does not match --commitment");
  EXPECT_EQ(run("decode large --frames 8 --use 2-5 --output back" + check), 0) << err_;
}

TEST_F(BlobCommand, AWriteThatFailsLeavesTheOldFileAndNoOther) {
  ASSERT_EQ(run(encode_ + " --output out"), 0) << err_;
  const std::string old = folder_.read("out");
  const auto count_files = [&] {
    return std::distance(std::filesystem::directory_iterator(folder_.path()), {});
  };
  const auto files = count_files();
  // The limit leaves room for the group's shared memory.
  EXPECT_EQ(run("encode payload --g1 g1 --frames 512 --frame-length 256 --output out",
                {"prlimit", "--fsize=4000000"}),
            1);
  EXPECT_THAT(err_, testing::HasSubstr("cannot write out"));
  EXPECT_TRUE(folder_.read("out") == old && count_files() == files);
}

TEST_F(BlobCommand, WritesToStandardOutputAfterWhatIsThereAndOnlyOnce) {
  const std::string frames = encode_slowly(payload_, {8, 2}).frames;
  ASSERT_EQ(run(encode_ + " --output /dev/stdout", {"sh", "-c", "echo old; exec \"$@\"", "-"}), 0) << err_;
  EXPECT_EQ(out_, "old\n" + frames);
  EXPECT_THAT(err_, testing::HasSubstr("commitment "));
  folder_.write("frames", encode_slowly("text\n", {8, 2}).frames);
  ASSERT_EQ(run("decode frames --frames 8 --use 3 --output /dev/stdout",
                {COLLECTIVES_PROGRAM, "run", "-n", "2", "--"}),
            0)
      << err_;
  EXPECT_EQ(out_, "text\n");
}

TEST_F(BlobCommand, GivesThePublishedValuesForThePublicSetup) {
  const char* const data = std::getenv("COLLECTIVES_PUBLIC_DATA");
  if (data == nullptr) GTEST_SKIP() << "COLLECTIVES_PUBLIC_DATA does not name the folder with blobs/g1.point";
  std::filesystem::create_symlink(std::filesystem::absolute(data) / "blobs/g1.point", folder_ / "public");
  std::string counting(200, '\0');
  std::iota(counting.begin(), counting.end(), 0);
  folder_.write("payload", counting);
  ASSERT_EQ(run("encode payload --g1 public --frames 8 --frame-length 2 --output out --json"), 0) << err_;
  EXPECT_EQ(field("commitment"), "d9449abcab39304ca911a8f39434f9d405e8e577e67be30df816370bf264c993");
  EXPECT_EQ(to_hex(folder_.read("out").substr(5 * 96, 96)),
            "e199b60c9188af5211bbd6304aab1dde8b9f7560e295666e975ec184df77cc8d"
            "0d89a32a0fc2ddbb0df7a7446cd8b4dc91af79fd98febfcb997c9bcf04d56a1f"
            "000cd1b741f5f1ef84fa32a1c6bb22a188426950eb942ea87cd277c9e209baa0");
}

}  // namespace
}  // namespace blob::test
