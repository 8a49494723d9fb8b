// The names of the side inputs that the built-in models take. Both are optional.

#ifndef SLUICE_MODELS_SIDE_INPUTS_H_
#define SLUICE_MODELS_SIDE_INPUTS_H_

namespace sluice {

// A list of integers, for a microbatch of one row: the lengths of the documents that are packed into it. A document
// attends only to itself, and its positions start from zero.
inline constexpr char kDocumentLengths[] = "document_lengths";

// An int64 tensor [batch, length]: each token's position, like `position_ids` in `transformers`.
inline constexpr char kPositions[] = "positions";

}  // namespace sluice

#endif  // SLUICE_MODELS_SIDE_INPUTS_H_
