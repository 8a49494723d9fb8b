#include "sluice/models/decoder/family_table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

namespace sluice {
namespace {

using enum DecoderConfig::QkNorm;

void ReadAttentionBias(FamilyReading& r) {
  r.reader.Flag("attention_bias", r.config.output_bias);
  r.config.qkv_bias = r.config.output_bias;
}

void ReadWindow(FamilyReading& r) { r.reader.OptionalSize("sliding_window", r.window, kMaxPositions); }

// Returns max_window_layers.
int64_t ReadQwenWindow(FamilyReading& r) {
  bool used = false;
  int64_t blocks = 28;
  r.reader.Flag("use_sliding_window", used);
  r.reader.Whole("max_window_layers", blocks, 0, 1 << 12);
  r.reader.Skip("sliding_window");
  r.window = used ? 4096 : 0;
  if (used) ReadWindow(r);
  return blocks;
}

void ReadExperts(FamilyReading& r) {
  ExpertsConfig& experts = r.config.experts;
  r.reader.Size({"num_experts", "num_local_experts"}, experts.count, 1 << 12);
  r.reader.Size({"num_experts_per_tok"}, experts.top_k, experts.count);
  experts.router_loss = 0.001;
  r.reader.NotNegative("router_aux_loss_coef", experts.router_loss);
  experts.intermediate_size = r.config.intermediate_size;
  experts.blocks.assign(r.config.windows.size(), true);
}

void ReadQwenExperts(FamilyReading& r) {
  ReadExperts(r);
  ExpertsConfig& experts = r.config.experts;
  int64_t step = 1;
  std::vector<int64_t> dense;
  r.reader.Size({"moe_intermediate_size"}, experts.intermediate_size, 1 << 22);
  r.reader.Flag("norm_topk_prob", experts.renormalise);
  r.reader.Size({"decoder_sparse_step"}, step, 1 << 12);
  r.reader.Indices("mlp_only_layers", dense);
  for (int64_t block = 0; block < std::ssize(experts.blocks); ++block)
    experts.blocks[block] = (block + 1) % step == 0 && std::ranges::count(dense, block) == 0;
}

void Llama(FamilyReading& r) {
  ReadAttentionBias(r);
  r.reader.Flag("mlp_bias", r.config.mlp_biases);
}

void Mixtral(FamilyReading& r) {
  ReadWindow(r);
  ReadExperts(r);
  r.reader.Fraction("router_jitter_noise", r.config.experts.jitter);
  r.config.experts.names = {.module = "block_sparse_moe", .gate = "w1", .up = "w3", .down = "w2"};
}

void ReadLateWindows(FamilyReading& r) {
  r.slides = [first = ReadQwenWindow(r)](int64_t block) { return block >= first; };
  r.follows_layer_types = true;
}

void Qwen2(FamilyReading& r) {
  ReadLateWindows(r);
  r.config.qkv_bias = true;
}

void Qwen3(FamilyReading& r) {
  ReadLateWindows(r);
  ReadAttentionBias(r);
  r.config.qk_norm = kEachHead;
}

void Qwen2Moe(FamilyReading& r) {
  r.slides = [end = ReadQwenWindow(r)](int64_t block) { return block % 2 == 0 && block < end; };
  r.follows_layer_types = true;
  ReadQwenExperts(r);
  r.reader.Flag("qkv_bias", r.config.qkv_bias);
  r.reader.Size({"shared_expert_intermediate_size"}, r.config.experts.shared_size, 1 << 22);
}

void Qwen3Moe(FamilyReading& r) {
  ReadQwenWindow(r);
  ReadQwenExperts(r);
  ReadAttentionBias(r);
  r.config.qk_norm = kEachHead;
}

void Olmoe(FamilyReading& r) {
  ReadExperts(r);
  ReadAttentionBias(r);
  r.reader.Flag("norm_topk_prob", r.config.experts.renormalise);
  r.reader.OptionalPositive("clip_qkv", r.config.clip_qkv);
  r.config.qk_norm = kAllHeads;
}

void ReadMultipliers(FamilyReading& r) {
  r.reader.Positive("attention_multiplier", r.config.attention_scale.emplace(1));
  r.reader.Positive("embedding_multiplier", r.config.embedding_multiplier);
  r.reader.Positive("residual_multiplier", r.config.residual_multiplier);
  r.reader.Positive("logits_scaling", r.config.logits_scaling);
}

void Granite(FamilyReading& r) {
  Llama(r);
  ReadMultipliers(r);
}

void GraniteMoe(FamilyReading& r) {
  ReadAttentionBias(r);
  ReadMultipliers(r);
  ReadExperts(r);
  r.config.experts.names = {.module = "block_sparse_moe", .router = "router.layer"};
  r.config.experts.stacked = {"block_sparse_moe.router.layer.weight", "block_sparse_moe.input_linear.weight",
                              "block_sparse_moe.output_linear.weight", /*exported=*/true};
}

// Every `period`th block has full attention.
void ReadGemma(FamilyReading& r, int64_t period) {
  ReadAttentionBias(r);
  ReadWindow(r);
  r.slides = [period](int64_t block) { return (block + 1) % period != 0; };
  r.follows_layer_types = true;
  DecoderConfig& config = r.config;
  double scalar = 256;
  r.reader.Positive("query_pre_attn_scalar", scalar);
  r.reader.OptionalPositive("final_logit_softcapping", config.logit_soft_cap);
  r.reader.Only("hidden_activation", "gelu_pytorch_tanh");
  r.reader.Skip("hidden_act");
  config.attention_scale = 1 / std::sqrt(scalar);
  config.embedding_multiplier = std::sqrt(config.hidden_size);
  config.rounds_embedding_multiplier = config.geglu = config.post_norms = true;
  config.norm_offset = 1;
}

void Gemma2(FamilyReading& r) {
  ReadGemma(r, 2);
  r.reader.OptionalPositive("attn_logit_softcapping", r.config.attention_soft_cap);
}

void Gemma3(FamilyReading& r) {
  int64_t period = 6;
  r.reader.Size({"sliding_window_pattern"}, period, 1 << 12);
  ReadGemma(r, period);
  r.config.qk_norm = kEachHead;
  // `transformers` 5 has a section for each type of layer. In version 4, rope_scaling is for full attention alone.
  r.window_rope = {{"rope_theta", r.json["rope_local_base_freq"]}};
  for (const auto& [key, settings] :
       {std::pair("sliding_attention", &r.window_rope), std::pair("full_attention", &r.rope)}) {
    if (const Json section = r.rope.value(key, Json()); section.is_object()) {
      r.rope.erase(key);
      settings->update(section);
    }
  }
}

void Phi3(FamilyReading& r) {
  ReadWindow(r);
  r.reader.Fraction("resid_pdrop", r.config.residual_dropout.emplace(0));
  r.config.fused_projections = true;
  // Microsoft's folders still name the code that they had before `transformers` took it in.
  r.reader.Skip("auto_map");
  r.reader.Skip("partial_rotary_factor");
  if (r.json.contains("partial_rotary_factor"))
    r.rope.emplace("partial_rotary_factor", r.json["partial_rotary_factor"]);
  for (const char* key : {"type", "rope_type"}) {
    if (const Json type = r.rope.value(key, Json()); type == "su" || type == "yarn") r.rope[key] = "longrope";
  }
}

constexpr auto kFamilies = std::to_array<DecoderFamily>({
    {"gemma2", "Gemma2ForCausalLM",
     R"({"max_position_embeddings": 8192, "num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0,
         "tie_word_embeddings": true, "sliding_window": 4096, "final_logit_softcapping": 30,
         "attn_logit_softcapping": 50})",
     Gemma2},
    {"gemma3_text", "Gemma3ForCausalLM",
     R"({"max_position_embeddings": 131072, "num_key_value_heads": 4, "head_dim": 256, "pad_token_id": 0,
         "tie_word_embeddings": true, "sliding_window": 4096, "rope_theta": 1e6, "rope_local_base_freq": 1e4})",
     Gemma3},
    {"granite", "GraniteForCausalLM", "{}", Granite},
    {"granitemoe", "GraniteMoeForCausalLM", R"({"num_experts": 8, "num_experts_per_tok": 2})", GraniteMoe},
    {"llama", "LlamaForCausalLM", "{}", Llama},
    {"mistral", "MistralForCausalLM",
     R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096})", ReadWindow},
    {"mixtral", "MixtralForCausalLM",
     R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
         "num_experts": 8, "num_experts_per_tok": 2})",
     Mixtral},
    {"olmoe", "OlmoeForCausalLM",
     R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "pad_token_id": 1, "num_experts": 64,
         "num_experts_per_tok": 8, "norm_topk_prob": false, "router_aux_loss_coef": 0.01})",
     Olmoe},
    {"phi3", "Phi3ForCausalLM",
     R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
         "pad_token_id": 32000})",
     Phi3},
    {"qwen2", "Qwen2ForCausalLM", R"({"max_position_embeddings": 32768, "num_key_value_heads": 32})", Qwen2},
    {"qwen2_moe", "Qwen2MoeForCausalLM",
     R"({"max_position_embeddings": 32768, "num_key_value_heads": 16, "qkv_bias": true, "num_experts": 60,
         "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
         "norm_topk_prob": false})",
     Qwen2Moe},
    {"qwen3", "Qwen3ForCausalLM", R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128})",
     Qwen3},
    {"qwen3_moe", "Qwen3MoeForCausalLM",
     R"({"max_position_embeddings": 32768, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
         "moe_intermediate_size": 768, "norm_topk_prob": false})",
     Qwen3Moe},
});

}  // namespace

std::span<const DecoderFamily> DecoderFamilies() { return kFamilies; }

}  // namespace sluice
