#include "models/files/hub.h"

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "base/text.h"
#include "models/files/generation_config.h"
#include "models/files/gguf.h"
#include "models/files/hub_download.h"
#include "models/files/safetensors.h"
#include "models/files/tokenizer_config.h"
#include "models/files/unicode.h"

namespace collectives::detail {
namespace {

/// NAME or OWNER/NAME, by the Hub's rules, which also make it one safe folder name in the cache.
bool is_hub_name(std::string_view name) {
  const auto is_part = [](std::string_view part) {
    return !part.empty() && part.size() <= 96 && part[0] != '.' && part[0] != '-' && part.back() != '-' &&
           std::ranges::all_of(part, is_name_character) && part.find("--") == std::string_view::npos &&
           part.find("..") == std::string_view::npos;
  };
  const std::size_t slash = name.find('/');
  return is_part(name.substr(0, slash)) &&
         (slash == std::string_view::npos || is_part(name.substr(slash + 1)));
}

constexpr const char* config_name = "config.json";

/// A path that stays inside a snapshot, and that a message can show.
bool is_hub_gguf_path(const std::string& path) {
  const auto is_odd = [](unsigned char letter) { return letter < ' ' || letter == 0x7F || letter == '\\'; };
  const auto leads_out = [](const std::filesystem::path& step) { return step == "." || step == ".."; };
  return path.ends_with(".gguf") && path.size() <= 1000 && path[0] != '/' &&
         path.find("//") == std::string::npos && std::ranges::none_of(path, is_odd) &&
         std::ranges::none_of(std::filesystem::path(path), leads_out);
}

/// The one GGUF model among the files of a folder or repository. Empty if there is none, or if there are
/// safetensors files too.
std::string choose_gguf(const std::string& place, std::vector<std::string> files) {
  if (std::ranges::count(files, single_weights_name) + std::ranges::count(files, weights_index_name) > 0)
    return {};
  std::erase_if(files, std::not_fn(is_hub_gguf_path));
  const std::vector<std::string> models = gguf_models_among(files);
  if (models.size() <= 1) return models.empty() ? "" : models[0];
  std::string choices;
  for (const std::string& model : slice(std::span(models), 0, 100)) {
    choices += "\n  " + (std::filesystem::path(place) / model).string();
  }
  throw_invalid("{} has {} GGUF models; give one of them:{}", place, models.size(), choices);
}

/// Without those in its folders. Empty if it cannot be read.
std::vector<std::string> files_in(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
    names.push_back(entry.path().filename());
  }
  return names;
}

/// The first file that the cached commit needs and lacks; empty if it is whole.
std::string first_missing_file(const HubCache& cache, const std::optional<std::string>& commit,
                               const std::string& first) {
  if (!commit) return first;
  std::set<std::string> needed = {config_name, "tokenizer.json"};
  if (first != config_name) {
    const std::vector<std::string> parts = gguf_part_names(first);
    needed = {parts.begin(), parts.end()};
  } else if (cache.holds(*commit, weights_index_name) && !cache.holds(*commit, single_weights_name)) {
    needed.merge(shard_names(cache.snapshot(*commit)));
  } else {
    needed.insert(single_weights_name);
  }
  const auto missing =
      std::ranges::find_if_not(needed, [&](const auto& name) { return cache.holds(*commit, name); });
  return missing == needed.end() ? std::string() : *missing;
}

void warn_of_uncached_settings(const HubCache& cache, const std::string& commit, const Logger& logger) {
  for (const char* name : {generation_config_name, tokenizer_config_name}) {
    if (cache.holds(commit, name) || cache.known_absent(commit, name)) continue;
    logger.write(LogLevel::warn, fmt::format("{} is not cached, so the model is taken to have none", name));
  }
}

/// The folder of a commit that has `first`, which is config.json or a GGUF file, and the rest of that model.
std::filesystem::path locate_snapshot(const std::string& model, const std::string& first,
                                      const HubCache& cache, const HubOptions& options) {
  const std::optional<std::string> cached = cache.main_commit();
  const std::string missing = first_missing_file(cache, cached, first);
  const auto use_cached = [&] {
    if (first == config_name) warn_of_uncached_settings(cache, *cached, options.logger);
    return cache.snapshot(*cached);
  };
  if (options.offline) {
    if (missing.empty()) return use_cached();
    throw_error(ErrorCode::unavailable,
                "{} is not a folder, the cache in {} lacks its {}, and HF_HUB_OFFLINE is set", quote(model),
                options.cache.string(), missing);
  }

  std::optional<ModelDownload> download;
  RemoteFile found;
  try {
    found = download.emplace(model, options, cache).look_up_first(first, /*patiently=*/!missing.empty());
    // At most some optional files are left to fetch, and the cache may be read-only.
    if (missing.empty() && found.commit == cached) return download->complete(found);
  } catch (const Error& error) {
    if (missing.empty()) {
      options.logger.write(LogLevel::warn, fmt::format("using the cached {}: {}", model, error.what()));
      return use_cached();
    }
    if (error.code() != ErrorCode::unavailable) throw;
    throw_error(error.code(), "{}. It is not a folder either, and the cache lacks its {}", error.what(),
                missing);
  }
  return download->complete(found);
}

/// The GGUF file that the name of a repository stands for, or empty. Only the Hub's list can tell, since a
/// cache holds just the files that were asked for.
std::string default_gguf(const std::string& model, const HubCache& cache, const HubOptions& options,
                         bool is_reachable) {
  std::optional<std::vector<std::string>> files;
  try {
    if (is_reachable) files = ModelDownload(model, options, cache).list_files();
  } catch (const Error& error) {
    // The failure that led here says more.
    options.logger.write(LogLevel::info, error.what());
  }
  if (!files) {
    const std::string recorded = cache.default_file();
    return is_hub_gguf_path(recorded) ? recorded : "";
  }
  std::string file;
  try {
    file = choose_gguf(model, std::move(*files));
  } catch (const Error&) {
    cache.set_default_file("");
    throw;
  }
  cache.set_default_file(file);
  return file;
}

std::filesystem::path locate_on_disk(const std::filesystem::path& path) {
  if (!is_gguf(path)) {
    const std::string file = choose_gguf(path, files_in(path));
    return file.empty() ? path : path / file;
  }
  if (path.extension() != ".gguf" && !starts_as_gguf(InputFile(path))) {
    throw_invalid(
        "the model {} is a file, but not in the GGUF format; give the folder that holds config.json",
        quote(path.string()));
  }
  return gguf_part_names(path).front();
}

}  // namespace

std::filesystem::path locate_model(const std::string& model, const HubOptions& options) {
  std::error_code ignored;
  if (std::filesystem::exists(model, ignored)) return locate_on_disk(model);

  const std::size_t end_of_name = model.find('/', model.find('/') + 1);
  const std::string name = model.substr(0, end_of_name);
  std::string file = end_of_name == std::string::npos ? "" : model.substr(end_of_name + 1);
  // A mistyped file in a folder that exists is not looked for on the Hub.
  if (model.ends_with(".gguf") &&
      (!is_hub_name(name) || !is_hub_gguf_path(file) || std::filesystem::is_directory(name, ignored))) {
    throw_invalid("the model {} is neither a file nor a Hugging Face name such as OWNER/NAME/FILE.gguf",
                  quote(model));
  }
  if (!model.ends_with(".gguf") && !is_hub_name(model)) {
    throw_invalid("the model {} is neither a folder nor a Hugging Face name such as OWNER/NAME",
                  quote(model));
  }
  if (options.cache.empty()) throw_invalid("there is no cache to hold {}: set HOME or HF_HOME", model);

  const HubCache cache(options.cache, name);
  try {
    if (file.empty()) return locate_snapshot(name, config_name, cache, options);
  } catch (const Error& error) {
    // Many repositories of GGUF files have a config.json too, so any file may be the first that is missing.
    const bool is_reachable = error.code() == ErrorCode::invalid_argument;
    file = default_gguf(name, cache, options, is_reachable);
    if (file.empty()) throw;
  }
  const std::string first = gguf_part_names(file).front();
  return locate_snapshot(name, first, cache, options) / first;
}

}  // namespace collectives::detail
