// Copies a token's embedding into each row's residual. A workgroup takes one row.

var<storage, read_write> residual: array<vec4f>;

#include "plan.wgsl"
#include "layouts.wgsl"

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) task: vec3u, @builtin(local_invocation_index) thread: u32) {
    let wanted = plan.rows[task.x].token;
    let start = task.x * settings.stride;
    let own = wanted / 16 - settings.first;  // which wraps around if it is in an earlier buffer
    if own >= settings.held { return; }
    let panel = panel_at(own);
    for (var index = thread; index < panel.units; index += THREADS) {
        var unit = unpack_{{ layouts[0].name }}(panel, wanted % 16, index);
        #if layouts[0].is_float
        for (var i = 0u; i < 4; i++) { residual[start + 4 * index + i] = settings.scale * unit[i]; }
        #else
        for (var i = 0u; i < 16; i++) {
            let levels = vec4f(unpack4xI8(unit.levels[i / 4][i % 4]));
            let values = unit.scales[i / 4] * levels - unit.minimums[i / 8];
            residual[start + 16 * index + i] = settings.scale * values;
        }
        #endif
    }
}
