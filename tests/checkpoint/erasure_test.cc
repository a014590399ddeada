#include <collectives/erasure.h>

#include <array>
#include <bit>
#include <numeric>

#include "checkpoint/place.h"

namespace collectives::checkpoint::test {
namespace {

std::uint8_t slow_product(unsigned a, unsigned b) {
  unsigned product = 0;
  for (; b != 0; b >>= 1, a = a << 1 ^ (a & 0x80 ? 0x11d : 0)) product ^= b & 1 ? a : 0;
  return static_cast<std::uint8_t>(product);
}

/// By x: the products with 1 / x.
const std::vector<Data>& quotients() {
  static const std::vector<Data> table = [] {
    std::vector<Data> made(256, Data(256));
    for (unsigned x = 1; x < 256; ++x) {
      for (unsigned quotient = 0; quotient < 256; ++quotient) made[x][slow_product(quotient, x)] = quotient;
    }
    return made;
  }();
  return table;
}

/// Stripes in one block of memory, with bytes between the shards that nothing may touch.
struct Stripes {
  /// Its parity is worked out from the definition.
  Stripes(int k, int m, const std::vector<std::size_t>& sizes, std::size_t alignment) : width(k + m) {
    std::size_t end = 1;
    for (const std::size_t size : sizes) {
      for (int position = 0; position < width; ++position) {
        shards.emplace_back((end + alignment - 1) / alignment * alignment, size);
        end = shards.back().first + size + 1;
      }
    }
    whole = random_data(end, end);
    for (std::size_t at = 0; at < shards.size(); ++at) {
      const std::size_t position = at % width;
      if (position < static_cast<std::size_t>(k)) continue;
      std::uint8_t* const parity = &whole[shards[at].first];
      std::fill_n(parity, shards[at].second, 0);
      for (int column = 0; column < k; ++column) {
        const std::uint8_t* const data = &whole[shards[at - position + column].first];
        const std::uint8_t* const terms = quotients()[position ^ column].data();
        for (std::size_t byte = 0; byte < shards[at].second; ++byte) parity[byte] ^= terms[data[byte]];
      }
    }
  }

  Data without(std::span<const int> positions) const {
    Data damaged = whole;
    for (std::size_t first = 0; first < shards.size(); first += width) {
      for (const int position : positions) {
        std::fill_n(&damaged[shards[first + position].first], shards[first].second, 0xa5);
      }
    }
    return damaged;
  }

  std::vector<Buffer> in(const Buffer& block) const {
    std::vector<Buffer> buffers;
    buffers.reserve(shards.size());
    for (const auto& [offset, size] : shards) {
      buffers.emplace_back(static_cast<std::byte*>(block.data()) + offset, size, DataType::uint8,
                           block.device());
    }
    return buffers;
  }

  int width;
  /// Offsets and sizes.
  std::vector<std::pair<std::size_t, std::size_t>> shards;
  Data whole;
};

class Erasure : public OnPlace {
 protected:
  bool encodes(const ErasureCode& code, const Stripes& stripes) {
    std::vector<int> positions(static_cast<std::size_t>(code.parity_shards()));
    std::iota(positions.begin(), positions.end(), code.data_shards());
    const Buffer block = upload(stripes.without(positions));
    std::vector<ConstBuffer> data;
    std::vector<Buffer> parity;
    for (int at = 0; const Buffer& shard : stripes.in(block)) {
      if (at++ % stripes.width < code.data_shards()) {
        data.push_back(shard);
      } else {
        parity.push_back(shard);
      }
    }
    code.encode(data, parity, stream());
    return download(block) == stripes.whole;
  }

  bool rebuilds(const ErasureCode& code, const Stripes& stripes, std::span<const int> lost) {
    const Buffer block = upload(stripes.without(lost));
    code.rebuild(stripes.in(block), lost, stream());
    return download(block) == stripes.whole;
  }
};

TEST_P(Erasure, RebuildsEveryPatternOfSmallCodes) {
  const int most_shards = GetParam() == Place::emulation ? 5 : 11;
  for (int k = 1; k <= most_shards; ++k) {
    for (int m = 0; k + m <= most_shards; ++m) {
      const ErasureCode code(k, m);
      const Stripes stripes(k, m, {83}, 16);
      ASSERT_TRUE(encodes(code, stripes)) << k << " + " << m;
      for (unsigned pattern = 0; pattern < 1U << (k + m); ++pattern) {
        if (std::popcount(pattern) > m) continue;
        std::vector<int> lost;
        for (int position = 0; position < k + m; ++position) {
          if ((pattern >> position & 1) != 0) lost.push_back(position);
        }
        ASSERT_TRUE(rebuilds(code, stripes, lost)) << k << " + " << m << " without " << pattern;
      }
    }
  }
}

TEST_P(Erasure, RebuildsRandomPatternsUpToTheLimit) {
  std::mt19937 random(9);
  std::vector<std::pair<int, int>> codes = {{255, 1}, {1, 255}, {128, 128}, {16, 4}, {17, 5}, {33, 7}};
  while (codes.size() < (GetParam() == Place::emulation ? 8 : 30)) {
    const int k = static_cast<int>(1 + random() % 255);
    codes.emplace_back(k, 1 + random() % (256 - k));
  }
  for (const auto& [k, m] : codes) {
    const ErasureCode code(k, m);
    const Stripes stripes(k, m, {64 + random() % 40}, k % 2 == 0 ? 1 : 16);
    ASSERT_TRUE(encodes(code, stripes)) << k << " + " << m;
    std::vector<int> lost(static_cast<std::size_t>(k + m));
    std::iota(lost.begin(), lost.end(), 0);
    std::ranges::shuffle(lost, random);
    lost.resize(random() % 2 == 0 ? m : 1 + random() % m);
    ASSERT_TRUE(rebuilds(code, stripes, lost)) << k << " + " << m;
  }
}

TEST_P(Erasure, TakesABatchOfAnySizesAndAlignment) {
  std::vector<std::size_t> sizes(70);
  std::iota(sizes.begin(), sizes.end(), 0);
  sizes.insert(sizes.end(), {4095, 4096, 16385, 0});
  for (const auto& [k, m, alignment] : {std::array{2, 1, 1}, {3, 2, 16}, {5, 3, 4}}) {
    const ErasureCode code(k, m);
    const Stripes stripes(k, m, sizes, alignment);
    EXPECT_TRUE(encodes(code, stripes)) << k << " + " << m;
    EXPECT_TRUE(rebuilds(code, stripes, std::array{1})) << k << " + " << m;
  }
  EXPECT_TRUE(encodes(ErasureCode(2, 2), Stripes(2, 2, {}, 1)));
  EXPECT_TRUE(encodes(ErasureCode(2, 2), Stripes(2, 2, {0, 0}, 1)));
}

TEST_P(Erasure, TakesLongShards) {
  const Stripes stripes(2, 2, {GetParam() == Place::emulation ? 100'003U : (4U << 20) + 19}, 16);
  const ErasureCode code(2, 2);
  EXPECT_TRUE(encodes(code, stripes));
  EXPECT_TRUE(rebuilds(code, stripes, std::array{3, 0}));
}

TEST_P(Erasure, FinishesAfterTheCodeIsDropped) {
  const Stripes stripes(3, 2, {50'000}, 16);
  const std::array lost = {0, 2};
  const Buffer block = upload(stripes.without(lost));
  ErasureCode(3, 2).rebuild(stripes.in(block), lost, stream());
  EXPECT_TRUE(download(block) == stripes.whole);
}

COLLECTIVES_ON_EVERY_PLACE(Erasure);

TEST(ErasureArguments, AreRefusedByName) {
  const auto refused = [](std::string_view part, const std::function<void()>& call) {
    expect_error(ErrorCode::invalid_argument, part, call);
  };
  refused("0 data and 1 parity", [] { const ErasureCode code(0, 1); });
  refused("2 data and -1 parity", [] { const ErasureCode code(2, -1); });
  refused("at most 256", [] { const ErasureCode code(250, 7); });
  refused("at most 256", [] { const ErasureCode code(INT32_MAX, INT32_MAX); });

  const ErasureCode code(2, 1);
  Data bytes(40);
  const auto part = [&](std::size_t offset, std::size_t size = 8, Device device = Device::cpu()) {
    return Buffer(&bytes[offset], size, DataType::uint8, device);
  };
  const auto encode = [&](const std::vector<ConstBuffer>& data, const std::vector<Buffer>& parity) {
    return [=] { code.encode(data, parity); };
  };
  const auto rebuild = [&](const std::vector<Buffer>& shards, const std::vector<int>& lost) {
    return [=] { code.rebuild(shards, lost); };
  };
  refused("3 data and 1 parity", encode({part(0), part(8), part(16)}, {part(24)}));
  refused("2 data and 0 parity", encode({part(0), part(8)}, {}));
  refused("shard 2 of stripe 0 has 7 bytes", encode({part(0), part(8)}, {part(16, 7)}));
  refused("is on cuda:1", encode({part(0), part(8, 8, Device::cuda(1))}, {part(16)}));
  refused("is null", encode({part(0), Buffer(nullptr, 8, DataType::uint8)}, {part(16)}));
  refused("overlaps shard 1", encode({part(0), part(8)}, {part(15)}));
  const std::vector whole = {part(0), part(8), part(16)};
  refused("got 2 shards", rebuild({part(0), part(8)}, {0}));
  refused("numbered 0 to 2", rebuild(whole, {3}));
  refused("numbered 0 to 2", rebuild(whole, {-1}));
  refused("lost twice", rebuild(whole, {1, 1}));
  refused("can bear the loss of 1", rebuild(whole, {0, 1}));
  refused("overlaps shard 2", rebuild({part(0), part(8), part(0)}, {0}));

  const Device absent = Device::cuda(4096);
  expect_error(ErrorCode::unavailable, "cuda:4096",
               encode({part(0, 8, absent), part(8, 8, absent)}, {part(16, 8, absent)}));
}

}  // namespace
}  // namespace collectives::checkpoint::test
