// Compiled once for each instruction set. Nothing here may use a standard-library template or a
// static initialiser: either could hand this set's instructions to a processor that lacks them.
#include "kernels/attention.h"
#include "kernels/delta.h"
#include "kernels/product.h"
#include "kernels/rows.h"
#include "kernels/scans.h"

namespace foretell {

extern constexpr Kernels FORETELL_TABLE = {
    FORETELL_NAME, panel_bytes, pack,          unpack,      all_finite,           compact,
    encode,        multiply,    multiply_pair, kPairedRows, Prefetcher::kTunable, normalize,
    activate,      scale,       add,           rotate,      add_products,         delta_step,
    write_kv,      attend,      maximum,       sum_exp,     find_above,           bound_noisy,
    read,          spin,
};

}  // namespace foretell
