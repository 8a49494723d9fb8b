#include "sluice/models/decoder/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "sluice/base/status.h"
#include "sluice/models/config_reader.h"

namespace sluice {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// A number that the settings lack is 0.
struct Scaling {
  // Returns the frequencies, given what to make of each pair's unscaled one.
  std::vector<float> Frequencies(absl::FunctionRef<double(int64_t pair, float plain)> scaled) const {
    std::vector<float> all(dim / 2);
    for (int64_t i = 0; i < dim / 2; ++i) {
      // The frequency is computed in fp32, as it was when the models were trained.
      all[i] = static_cast<float>(
          scaled(i, 1 / std::pow(static_cast<float>(theta), static_cast<float>(2 * i) / static_cast<float>(dim))));
    }
    return all;
  }

  // The number of a head's elements that are rotated.
  int64_t dim = 0;
  double theta = 10000;
  double factor = 0;
  double original_length = 0;
  double magnitude = 0;
};

// Divides a frequency by the factor if it makes few turns over the original length, keeps it if it makes many, and
// interpolates in between.
absl::StatusOr<RopeConfig> Llama3(const Scaling& rope, ConfigReader& reader) {
  double low = 0;
  double high = 0;
  reader.Positive("low_freq_factor", low);
  reader.Positive("high_freq_factor", high);
  SLUICE_RETURN_IF_ERROR(reader.status());
  if (low == 0 || high <= low || rope.original_length == 0)
    return BadInput("needs low_freq_factor, a larger high_freq_factor, and original_max_position_embeddings");
  return RopeConfig{rope.Frequencies([&](int64_t, float plain) {
    return std::lerp(plain / rope.factor, plain,
                     std::clamp((rope.original_length * plain / kTurn - low) / (high - low), 0.0, 1.0));
  })};
}

// Like Llama3(), but it interpolates by the pair's index, and also sharpens attention.
absl::StatusOr<RopeConfig> Yarn(const Scaling& rope, ConfigReader& reader) {
  double many_turns = 32;
  double few_turns = 1;
  double mscale = 0;
  double mscale_all_dim = 0;
  bool truncate = true;
  reader.Positive("beta_fast", many_turns);
  reader.Positive("beta_slow", few_turns);
  reader.NotNegative("mscale", mscale);
  reader.NotNegative("mscale_all_dim", mscale_all_dim);
  reader.Flag("truncate", truncate);
  SLUICE_RETURN_IF_ERROR(reader.status());
  const auto dim = static_cast<double>(rope.dim);
  const auto pair_with = [&](double turns) {
    return dim * std::log(rope.original_length / (turns * kTurn)) / (2 * std::log(rope.theta));
  };
  const double first = std::max(0.0, truncate ? std::floor(pair_with(many_turns)) : pair_with(many_turns));
  const double last = std::min(dim - 1, truncate ? std::ceil(pair_with(few_turns)) : pair_with(few_turns));
  const auto gain = [&](double slope) { return 1 + 0.1 * slope * std::log(std::max(1.0, rope.factor)); };
  return RopeConfig{rope.Frequencies([&](int64_t pair, float plain) {
                      const double scaled =
                          (static_cast<double>(pair) - first) / (last == first ? 0.001 : last - first);
                      return std::lerp(plain, plain / rope.factor, std::clamp(scaled, 0.0, 1.0));
                    }),
                    rope.magnitude != 0                  ? rope.magnitude
                    : mscale != 0 && mscale_all_dim != 0 ? gain(mscale) / gain(mscale_all_dim)
                                                         : gain(1)};
}

// Divides each frequency by a number of its own, from one list for short sequences and from another for long ones.
absl::StatusOr<RopeConfig> LongRope(const Scaling& rope, const Json& settings) {
  RopeConfig config{.magnitude = rope.magnitude != 0 ? rope.magnitude
                                                     : std::sqrt(1 + std::log(std::max(1.0, rope.factor)) /
                                                                         std::log(rope.original_length)),
                    .original_length = std::llround(rope.original_length)};
  for (const auto& [key, frequencies] :
       {std::pair("short_factor", &config.frequencies), std::pair("long_factor", &config.long_frequencies)}) {
    const Json list = settings.value(key, Json());
    if (!list.is_array() || std::ssize(list) != rope.dim / 2 ||
        !std::ranges::all_of(list, [](const Json& each) { return each.is_number() && each > 0; }))
      return BadInput(key, " must list ", rope.dim / 2, " numbers above 0");
    *frequencies = rope.Frequencies([&](int64_t pair, float plain) { return plain / list[pair].get<double>(); });
  }
  return config;
}

}  // namespace

absl::StatusOr<RopeConfig> ReadRope(const Json& settings, int64_t head_dim, int64_t& max_positions) {
  std::string type = "default";
  double rotated = 1;
  Scaling rope;
  ConfigReader reader(settings);
  reader.Text("type", type);
  reader.Text("rope_type", type);
  reader.Positive("rope_theta", rope.theta);
  reader.OptionalPositive("factor", rope.factor);
  reader.OptionalPositive("original_max_position_embeddings", rope.original_length);
  reader.OptionalPositive("attention_factor", rope.magnitude);
  reader.Fraction("partial_rotary_factor", rotated);
  for (const char* name : {"full_attention", "sliding_attention", "mrope_section"}) reader.Only(name);
  SLUICE_RETURN_IF_ERROR(reader.status());
  rope.dim = static_cast<int64_t>(static_cast<double>(head_dim) * rotated);
  if (rope.dim == 0 || rope.dim % 2 != 0)
    return BadInput("partial_rotary_factor must leave an even number of a head's elements, not ", rope.dim);

  if (type == "default") return RopeConfig{rope.Frequencies([](int64_t, float plain) { return plain; })};
  if (type == "linear" || type == "llama3") {
    if (rope.factor == 0) return BadInput("lacks factor");
    return type == "llama3" ? Llama3(rope, reader)
                            : RopeConfig{rope.Frequencies([&](int64_t, float plain) { return plain / rope.factor; })};
  }
  if (type != "yarn" && type != "longrope")
    return BadInput("the rope_type \"", type,
                    "\" is not supported; only default, linear, llama3, yarn and longrope are");
  if (rope.original_length == 0) rope.original_length = static_cast<double>(max_positions);
  if (rope.original_length < 2 || rope.original_length > kMaxPositions || rope.theta <= 1)
    return BadInput(type, " needs a rope_theta above 1, and original_max_position_embeddings from 2 to ",
                    kMaxPositions);
  if (rope.factor == 0) rope.factor = static_cast<double>(max_positions) / rope.original_length;
  if (type == "longrope") return LongRope(rope, settings);
  // Qwen's users add YaRN to config.json, and leave max_position_embeddings as it was.
  max_positions = std::max(max_positions,
                           static_cast<int64_t>(std::min<double>(kMaxPositions, rope.factor * rope.original_length)));
  return Yarn(rope, reader);
}

}  // namespace sluice
