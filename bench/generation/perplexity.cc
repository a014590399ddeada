// Prints a model's perplexity on a text, as llama.cpp's tool reckons it: the text is cut into chunks, and
// each chunk's first half is only context for its second. The model must put no token before a text.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/json.h"
#include "models/files/tokenizer.h"
#include "models/llama_layers.h"

namespace collectives::detail {
namespace {

double surprise_at(std::span<const float> logits, std::int32_t token) {
  const double largest = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  return std::log(total) + largest - logits[token];
}

double perplexity_of(const std::string& path, const std::string& text, std::size_t length,
                     std::size_t chunks) {
  const LlamaFiles model(path);
  const Tokens tokens = Tokenizer(path).encode(text);
  if (tokens.size() < length * chunks) throw_invalid("the text has only {} tokens", tokens.size());

  Tokens positions(length);
  std::iota(positions.begin(), positions.end(), 0);
  const Tokens zeros(length);
  const auto scored = std::span<const std::int32_t>(positions).subspan(length / 2, length / 2 - 1);
  const auto for_scored = std::span(zeros).first(scored.size());
  Workspace space(compute::ComputeDevice("cpu"), model.config,
                  {.rows = length,
                   .output_rows = scored.size(),
                   .slots = 1,
                   .positions = length,
                   .cache_type = DataType::float16},
                  {});
  Progress unwatched;
  std::vector<std::unique_ptr<LlamaLayer>> layers;
  layers.push_back(make_embedding_layer(space, model.embedding));
  for (const StoredDecoder& decoder : model.decoders)
    layers.push_back(make_decoder_layer(space, decoder, unwatched));
  layers.push_back(make_output_layer(space, model, {}, {}, /*returns_logits=*/true, unwatched));

  double surprise = 0;
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
    const auto own = std::span(tokens).subspan(chunk * length, length);
    const BatchView batch{own, positions, zeros, scored, for_scored, for_scored};
    space.begin(batch, {});
    pipeline::Tensors outputs;
    for (const auto& layer : layers) {
      outputs.clear();
      layer->run(batch, outputs);
    }
    const std::size_t width = model.config.vocabulary_size;
    for (std::size_t row = 0; row < scored.size(); ++row)
      surprise += surprise_at(outputs.values<float>(1).subspan(row * width, width), own[scored[row] + 1]);
  }
  return std::exp(surprise / static_cast<double>(chunks * scored.size()));
}

}  // namespace
}  // namespace collectives::detail

int main(int argc, char** argv) try {
  using namespace collectives::detail;
  if (argc != 5) throw_invalid("usage: perplexity MODEL TEXT_FILE CHUNK_TOKENS CHUNKS");
  fmt::print("{}\n", perplexity_of(argv[1], read_small_file("text", argv[2]),
                                   parse_in_range("CHUNK_TOKENS", argv[3], 4, 4096),
                                   parse_in_range("CHUNKS", argv[4], 1, 10000)));
} catch (const std::exception& error) {
  fmt::print(stderr, "perplexity: {}\n", error.what());
  return 1;
}
