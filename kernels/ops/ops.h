// The operations that a model is made of. Each is a plain value: every pointer is to device memory
// or to Weights, and every array is dense and row-major.
//
// To add one, declare its struct in this folder, list it in Op, and define its functions in each
// back end: reference/reference.h, cpu/device.h and cuda/runtime/device.h say which.
#pragma once

#include <concepts>
#include <type_traits>
#include <variant>

#include "kernels/ops/attention.h"
#include "kernels/ops/experts.h"
#include "kernels/ops/latent_attention.h"
#include "kernels/ops/linear.h"
#include "kernels/ops/logits.h"
#include "kernels/ops/recurrent.h"
#include "kernels/ops/rows.h"
#include "kernels/ops/sample.h"
#include "kernels/ops/selective.h"

namespace bitsift {

using Op = std::variant<GatherRowsOp, DequantizeOp, AddNormedOp, SoftCapOp,  // rows.h
                        GateOp, GatedNormOp, KeepRowsOp, CopyRowsOp,         // rows.h
                        LinearOp,                                            // linear.h
                        ChosenRowsOp, RescoreOp,                             // selective.h
                        AttentionOp,                                         // attention.h
                        LatentAttentionOp,                                   // latent_attention.h
                        CausalConvOp, RecurrenceOp,                          // recurrent.h
                        RouteOp, ExpertsOp,                                  // experts.h
                        ShortlistOp, MaskOp, BiasOp, LogprobsOp,             // logits.h
                        RecordTokensOp, SampleOp>;                           // sample.h

// A GPU finds a graph by comparing operations, and passes them to kernels by value. Each struct
// defaults its operator==, which therefore covers any field that is added.
template <typename Variant>
inline constexpr bool kAreValues = false;
template <typename... Ops>
inline constexpr bool kAreValues<std::variant<Ops...>> =
    ((std::equality_comparable<Ops> && std::is_trivially_copyable_v<Ops>) && ...);
static_assert(kAreValues<Op>);

}  // namespace bitsift
