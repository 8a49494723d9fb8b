#include "sluice/nn/parameter_table.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <tuple>

#include "c10/util/accumulate.h"
#include "sluice/base/status.h"
#include "sluice/base/text.h"
#include "sluice/nn/parameter.h"
#include "sluice/proto/parameter.pb.h"

namespace sluice {
namespace {

absl::Status CheckStacks(const std::vector<ParameterInfo>& entries) {
  const auto kind = [](const ParameterInfo& info) {
    return std::tuple(info.dtype, info.trainable, info.compact, info.shape.size());
  };
  std::map<std::pair<int, std::string>, const ParameterInfo*> firsts;
  for (const ParameterInfo& info : entries) {
    if (info.stack.empty()) continue;
    if (info.uses.size() > 1) return BadInput(info.name, " is tied, so it cannot be in the stack ", info.stack);
    const ParameterInfo& first = *firsts.try_emplace({info.uses[0].layer, info.stack}, &info).first->second;
    if (kind(first) != kind(info)) {
      return BadInput(first.name, " and ", info.name, " are in the stack ", info.stack,
                      ", but differ in dtype, trainability, storage or their number of dimensions");
    }
  }
  return absl::OkStatus();
}

// Says which rank of the expert group holds the parameter of `expert`, and takes it from the others.
absl::Status PlaceExpert(ExpertIndex expert, int rank, int ranks, ParameterInfo& info) {
  if (expert.index < 0 || expert.index >= expert.count)
    return BadInput(info.name, " belongs to expert ", expert.index, " of ", expert.count, ", which cannot exist");
  if (ranks == 1) return absl::OkStatus();
  if (expert.count < ranks)
    return BadInput("the layer of ", info.name, " has only ", Count(expert.count, "expert"), " to spread over ",
                    Count(ranks, "rank"));
  Parameter*& local = info.uses[0].local;
  if (info.buffer || (local != nullptr && local->original.defined()))
    return BadInput(info.name, " belongs to an expert, so it cannot be a buffer or an adopted tensor");
  info.expert_rank = expert.Holder(ranks);
  if (info.expert_rank != rank) local = nullptr;
  return absl::OkStatus();
}

}  // namespace

int64_t ParameterInfo::numel() const { return c10::multiply_integers(shape); }

int64_t ParameterInfo::local_numel() const { return c10::multiply_integers(local_shape); }

Parameter* ParameterInfo::FirstLocal() const {
  const auto use = std::ranges::find_if(uses, &Use::local);
  return use == uses.end() ? nullptr : use->local;
}

std::vector<int> ParameterInfo::Holders() const {
  std::set<int> ranks;
  for (const Use& use : uses) ranks.insert(use.rank);
  return {ranks.begin(), ranks.end()};
}

std::string ParameterTable::Declare(const std::deque<Parameter>& local) {
  proto::Declarations declarations;
  for (const Parameter& parameter : local) {
    proto::Declaration& item = *declarations.add_items();
    item.set_layer(parameter.layer);
    item.set_name(parameter.spec.name);
    item.mutable_shape()->Assign(parameter.spec.shape.begin(), parameter.spec.shape.end());
    item.set_dtype(static_cast<int>(parameter.spec.dtype));
    item.set_trainable(parameter.spec.trainable);
    item.set_buffer(parameter.spec.buffer);
    item.set_compact(parameter.spec.compact);
    item.set_stack(parameter.spec.stack);
    if (const std::optional<Partition>& partition = parameter.spec.partition) {
      item.mutable_partition()->set_dim(partition->dim);
      item.mutable_partition()->set_sections(partition->sections);
      item.mutable_partition()->set_unit(partition->unit);
      item.mutable_partition()->set_first_section(partition->first_section);
    }
    if (const std::optional<ExpertIndex>& expert = parameter.spec.expert) {
      item.mutable_expert()->set_index(expert->index);
      item.mutable_expert()->set_count(expert->count);
    }
  }
  return declarations.SerializeAsString();
}

absl::StatusOr<ParameterTable> ParameterTable::Merge(const std::vector<std::string>& declarations, int rank,
                                                     std::deque<Parameter>& local, int tensor_rank, int tensor_size,
                                                     int expert_rank, int expert_size) {
  // One entry for each use, before tied uses are merged.
  std::vector<ParameterInfo> all;
  for (int holder = 0; holder < std::ssize(declarations); ++holder) {
    proto::Declarations parsed;
    if (!parsed.ParseFromString(declarations[holder])) return absl::DataLossError("received a damaged parameter list");
    for (int i = 0; i < parsed.items_size(); ++i) {
      const proto::Declaration& item = parsed.items(i);
      all.push_back({item.name(),
                     {item.shape().begin(), item.shape().end()},
                     static_cast<c10::ScalarType>(item.dtype()),
                     item.trainable(),
                     {{item.layer(), holder, holder == rank ? &local[i] : nullptr}}});
      ParameterInfo& info = all.back();
      info.local_shape = info.shape;
      info.buffer = item.buffer();
      info.compact = item.compact();
      info.stack = item.stack();
      if (item.has_expert())
        SLUICE_RETURN_IF_ERROR(
            PlaceExpert({item.expert().index(), item.expert().count()}, expert_rank, expert_size, info));
      if (!item.has_partition()) continue;
      if (info.buffer) return BadInput("the buffer ", info.name, " cannot be partitioned");
      const Partition& partition = info.partition.emplace(item.partition().dim(), item.partition().sections(),
                                                          item.partition().unit(), item.partition().first_section());
      SLUICE_RETURN_IF_ERROR(WithContext(partition.Check(info.shape, tensor_size), info.name));
      info.local_shape = partition.LocalShape(info.shape, tensor_rank, tensor_size);
    }
  }
  std::ranges::stable_sort(all, {}, [](const ParameterInfo& info) { return info.uses[0].layer; });

  ParameterTable table;
  for (const ParameterInfo& info : all) {
    if (info.trainable && !c10::isFloatingType(info.dtype))
      return BadInput("the trainable parameter ", info.name, " is not floating-point");
    const auto [position, fresh] = table.index_.emplace(info.name, table.entries_.size());
    if (fresh) {
      table.entries_.push_back(info);
      continue;
    }
    ParameterInfo& first = table.entries_[position->second];
    if (first.expert_rank || info.expert_rank)
      return BadInput(info.name, " belongs to an expert, so it cannot be tied");
    if (first.buffer || info.buffer)
      return BadInput("layers ", first.uses[0].layer, " and ", info.uses[0].layer, " cannot share the buffer ",
                      info.name);
    if (first.shape != info.shape || first.dtype != info.dtype || first.trainable != info.trainable ||
        first.partition != info.partition || first.compact != info.compact) {
      return BadInput("layers ", first.uses[0].layer, " and ", info.uses[0].layer, " share the parameter ", info.name,
                      " but differ on its shape, dtype, trainability, partition or storage");
    }
    first.uses.push_back(info.uses[0]);
  }
  SLUICE_RETURN_IF_ERROR(CheckStacks(table.entries_));
  return table;
}

absl::StatusOr<const ParameterInfo*> ParameterTable::Find(std::string_view name) const {
  const auto position = index_.find(name);
  if (position != index_.end()) return &entries_[position->second];
  const auto names = std::views::keys(index_);
  const std::string advice = Suggest(name, {names.begin(), names.end()});
  // A large model's list of parameter names would drown the message.
  return absl::NotFoundError(
      absl::StrCat("the model has no parameter ", name, advice.size() < 200 ? "; " + advice : ""));
}

}  // namespace sluice
