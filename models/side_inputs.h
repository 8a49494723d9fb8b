// The names of the side inputs that the built-in models take. All are optional.

#ifndef SLUICE_MODELS_SIDE_INPUTS_H_
#define SLUICE_MODELS_SIDE_INPUTS_H_

namespace sluice {

// A list of integers, for a microbatch of one row: the lengths of the documents that are packed into it. A document
// attends only to itself, and its positions start from zero.
inline constexpr char kDocumentLengths[] = "document_lengths";

// An int64 tensor [batch, length]: each token's position, like `position_ids` in `transformers`.
inline constexpr char kPositions[] = "positions";

// For a model with experts, an integer tensor [batch]: how many tokens each row has before its padding. Padding goes to
// no expert, and does not count in the balancing loss. Without this input, a row ends at its last target.
inline constexpr char kRowLengths[] = "row_lengths";

// For a model with experts, a double: the microbatch's weight in the main loss, which is its weight in the balancing
// loss too. Without this input, it is the total weight of the targets.
inline constexpr char kLossWeight[] = "loss_weight";

}  // namespace sluice

#endif  // SLUICE_MODELS_SIDE_INPUTS_H_
