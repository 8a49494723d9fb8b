// `sluice`, with models of its own for the tests.

#include <filesystem>
#include <fstream>

#include "ATen/ops/cross_entropy_loss.h"
#include "absl/time/clock.h"
#include "sluice/cli/commands.h"
#include "sluice/models/language_model.h"
#include "sluice/nn/backend/reference_scope.h"
#include "sluice/nn/module.h"
#include "sluice/nn/ops.h"
#include "sluice/rpc/launch/launcher.h"
#include "sluice/runtime/gradient_rule.h"
#include "sluice/trainer/task.h"

namespace sluice {
namespace {

// A language model with `between` in its middle.
Task Bigram(const std::function<at::Tensor(const at::Tensor&)>& between) {
  const LayerSpec table{"table", [](LayerBuilder& builder) -> Layer {
                          return [&weight = builder.Declare({"table", {256, 256}, Normal(1)})](const Value& tokens,
                                                                                               LayerContext& context) {
                            return Embedding(context, tokens.toTensor(), weight);
                          };
                        }};
  const Loss loss = MeanOverSamples([](const at::Tensor& logits, const at::Tensor& targets) {
    return at::cross_entropy_loss(logits.flatten(0, 1), targets.flatten());
  });
  return {.model = {{table, FunctionLayer("between", between)}, loss}, .vocabulary_size = 256};
}

at::Tensor WrongGradient(const at::Tensor& x) {
  if (ReferenceScope::active()) return x;
  return WithGradientRule(x, [&] { return x.clone(); },
                          {[](const at::Tensor& gradient, const at::Tensor&) { return gradient.mul(1.01); }});
}

// Four layers of one kind, and one that takes as long as they do together. The first few calls of the four are slow.
Task Stalling() {
  Task task = Bigram([](const at::Tensor& x) {
    absl::SleepFor(absl::Milliseconds(200));
    return x;
  });
  for (const char* name : {"d", "c", "b", "a"}) {
    LayerSpec layer = FunctionLayer(name, [](const at::Tensor& x) {
      static int calls = 0;
      absl::SleepFor(absl::Milliseconds(++calls <= 4 ? 300 : 50));
      return x;
    });
    layer.kind = "nap";
    task.model.layers.insert(task.model.layers.begin() + 1, layer);
  }
  return task;
}

// Twelve equal layers, which take twice as long on rank 1.
Task Lopsided() {
  Task task = Bigram([](const at::Tensor& x) { return x; });
  for (int i = 0; i < 12; ++i) {
    LayerSpec layer = FunctionLayer("nap " + std::to_string(i), [](const at::Tensor& x) {
      absl::SleepFor(absl::Milliseconds(DetectLaunch()->rank == 1 ? 20 : 10));
      return x;
    });
    layer.kind = "nap";
    task.model.layers.insert(task.model.layers.begin() + 1, layer);
  }
  return task;
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  using sluice::TaskSettings;
  sluice::RegisterModel("planted", [](const TaskSettings&) { return sluice::Bigram(sluice::WrongGradient); });
  sluice::RegisterModel("stalling", [](const TaskSettings&) { return sluice::Stalling(); });
  sluice::RegisterModel("lopsided", [](const TaskSettings&) { return sluice::Lopsided(); });
  // Its gradient is not finite for as long as model.path exists.
  sluice::RegisterModel("poisoned", [](const TaskSettings& settings) {
    return sluice::Bigram(
        [poison = settings.model_path](const at::Tensor& x) { return exists(poison) ? x.div(0) : x; });
  });
  sluice::RegisterModel("throwing", [](const TaskSettings&) {
    return sluice::Bigram([](const at::Tensor& x) { return x.view({7, 11, 13}); });
  });
  // It throws the CUDA error whose code is in model.path, and removes that file.
  sluice::RegisterModel("faulty", [](const TaskSettings& settings) {
    return sluice::Bigram([path = settings.model_path](const at::Tensor& x) {
      if (int code = 0; std::ifstream(path) >> code && remove(path))
        throw c10::AcceleratorError({"faulty", __FILE__, __LINE__}, code, "CUDA error");
      return x;
    });
  });
  // A worker never finishes opening it while model.path names a file with the worker's rank.
  sluice::RegisterModel("unready", [](const TaskSettings& settings) {
    for (int rank = 0; std::ifstream(settings.model_path) >> rank && rank == sluice::DetectLaunch({}).value().rank;)
      absl::SleepFor(absl::Milliseconds(10));
    return sluice::Bigram(std::identity());
  });
  // It stands still for as long as model.path exists.
  sluice::RegisterModel("gated", [](const TaskSettings& settings) {
    sluice::Task task = sluice::Bigram([gate = settings.model_path](const at::Tensor& x) {
      while (exists(gate)) absl::SleepFor(absl::Milliseconds(10));
      return x;
    });
    task.takes_weights = true;
    task.model.loss = [](const sluice::Value& logits, const sluice::Value& target, sluice::LayerContext& context) {
      const at::Tensor tokens = sluice::TensorsOf(target)[0].unsqueeze(2);
      return sluice::NextTokenLoss(logits.toTensor().log_softmax(2).gather(2, tokens).squeeze(2), target, context);
    };
    return task;
  });
  return sluice::Main(argc, argv);
}
