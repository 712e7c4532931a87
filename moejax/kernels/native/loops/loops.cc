// The table of inner loops for the instruction set that this file is being compiled for.
#include "../loops.h"

#include "attend.h"
#include "attend_backward.h"
#include "float8_product.h"
#include "float_product.h"
#include "gradients.h"
#include "packed_product.h"
#include "recur.h"
#include "repack.h"
#include "rowwise.h"

namespace moejax {
namespace {

using TileLoop = decltype(Loops::multiply_tile);

template <int Bits, Unpack Inlined = nullptr>
TileLoop packed_loop(const Description& is) {
  return is.group_size == 16 ? multiply_packed<Bits, 16, Inlined> : multiply_packed<Bits, 32, Inlined>;
}

TileLoop tile_loop(const Description& is) {
  switch (is.storage) {
    case Storage::kFloat32: return multiply_floats<Storage::kFloat32>;
    case Storage::kBfloat16: return multiply_floats<Storage::kBfloat16>;
    case Storage::kFloat16: return multiply_floats<Storage::kFloat16>;
    case Storage::kPacked: break;
  }
  switch (is.coding) {
    case Coding::kLinear:
      return with_constant<1, 2, 3, 4, 5, 6, 8>(is.code_bits, [&](auto bits) {
        return packed_loop<bits.value, unpack_linear<bits.value>>(is);
      });
    case Coding::kTable: return is.byte_bits <= 5 ? packed_loop<5, unpack_table>(is) : packed_loop<8, unpack_table>(is);
    case Coding::kCodebook: return is.byte_bits <= 5 ? packed_loop<5>(is) : packed_loop<7>(is);
    case Coding::kTrits: return multiply_packed<2, 32, unpack_trits>;
    case Coding::kFloat8:
      if (is_unscaled_float8(is)) return multiply_float8<32, true>;
      return is.group_size == 16 ? multiply_float8<16> : multiply_float8<32>;
  }
  __builtin_trap();
}

void multiply_tile(const Matrices& matrices, int expert, int tile, const TokenBatch& batch, float* sums) {
  tile_loop(matrices.is)(matrices, expert, tile, batch, sums);
}

}  // namespace

#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace MOEJAX_INSTRUCTION_SET {
extern const Loops kLoops = {
    NAME_OF(MOEJAX_INSTRUCTION_SET),
    round_activations, multiply_tile, sizeof(TransposedScratch), multiply_transposed, add_outer_products,
    rms_norm, rotate, swiglu, swiglu_gradient, weighted_sum, sum_odds,
    attend, merge_attended, attend_backward_scratch, attend_backward, score_keys,
    recurrence_scratch, recur, repack_tile, spin_dot_products,
};
}

}  // namespace moejax
