// The fingerprints that tell one job from another. All ranks must agree on them, and a job resumes only from a
// checkpoint that has the same ones.

#ifndef SLUICE_TRAINER_JOB_IDENTITY_H_
#define SLUICE_TRAINER_JOB_IDENTITY_H_

#include <array>
#include <optional>
#include <string>

namespace sluice {

// Each field is a fingerprint, or unset if the job does not know it. Checkpoints store them, so the way that each is
// computed must not change.
struct JobIdentity {
  std::optional<std::string> data;
  // Covers all of the data, where `data` only samples it. Sluice 0.1 did not store it.
  std::optional<std::string> data_checksum;
  std::optional<std::string> adapter;
  std::optional<std::string> initial_weights;
  std::optional<std::string> model_config;
  std::optional<std::string> model;
};

struct IdentityField {
  std::optional<std::string> JobIdentity::* member;
  // The field's key in a checkpoint's trainer.json, which the format fixes.
  const char* key;
  // The field's name in messages.
  const char* label;
};

inline constexpr std::array<IdentityField, 6> kIdentityFields = {{
    {&JobIdentity::data, "the data", "the data"},
    {&JobIdentity::data_checksum, "data_checksum", "the content of the data"},
    {&JobIdentity::adapter, "the adapter", "the LoRA adapter"},
    {&JobIdentity::initial_weights, "the model's start", "the model's initialisation"},
    {&JobIdentity::model_config, "the model's config.json", "the model's config.json"},
    {&JobIdentity::model, "the model", "the model"},
}};

}  // namespace sluice

#endif  // SLUICE_TRAINER_JOB_IDENTITY_H_
