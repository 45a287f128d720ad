// A matrix times a tile of up to TILE rows: one shader for a single row, a tree and a prompt.
//
// A thread has one output and every SEGMENTS-th unit of its weights, which it unpacks once for all
// the rows. A group's dot product is an exact integer. The segments' sums are added in order.
//
// `activated`: a workgroup has 32 gates and 32 ups, and writes one group of the next inputs.
// `routed`: there is a matrix for each expert, and a tile is of the pairs that chose one.

var<storage> inputs: array<vec4u>;

#include "layouts.wgsl"
#if routed
#set count_type = "u32"
#include "routing.wgsl"
var<storage> routing: Routing;
#else
#include "plan.wgsl"
#endif
#if activated
#from "inputs.wgsl" import store_group
#include "inputs.wgsl"
#else
var<storage, read_write> next: array<f32>;
#endif

const TILE = {{ TILE }}u;
const PANELS = {{ 4 if activated else 1 }}u;
const SEGMENTS = THREADS / 16 / PANELS;

var<workgroup> partial_sums: array<array<f32, THREADS>, TILE>;

fn dot16(left: vec4u, right: vec4u) -> i32 {
    return dot4I8Packed(left.x, right.x) + dot4I8Packed(left.y, right.y)
        + dot4I8Packed(left.z, right.z) + dot4I8Packed(left.w, right.w);
}

#for layout in layouts
#if layout.is_float
fn add_{{ layout.name }}(earlier: f32, unit: mat4x4f, index: u32, row: u32) -> f32 {
    var sum = earlier;
    #for i in range(4)
    let values{{ i }} = bitcast<vec4f>(inputs[row + 4 * index + {{ i }}]);
    #for lane in "xyzw"
    sum = fma(unit[{{ i }}].{{ lane }}, values{{ i }}.{{ lane }}, sum);
    #endfor
    #endfor
    return sum;
}
#else
fn add_{{ layout.name }}(earlier: f32, unit: Unit, index: u32, row: u32) -> f32 {
    var sum = earlier;
    #for group in range(2)
    {
        let at = row + settings.width / 4 + 6 * index + {{ 3 * group }};
        let first = dot16(unit.levels[{{ 2 * group }}], inputs[at]);
        let second = dot16(unit.levels[{{ 2 * group + 1 }}], inputs[at + 1]);
        let factors = bitcast<vec2f>(inputs[at + 2].xy);
        #if layout.name == "Q6_K"
        sum = fma(f32(first), unit.scales[{{ 2 * group }}] * factors.x, sum);
        sum = fma(f32(second), unit.scales[{{ 2 * group + 1 }}] * factors.x, sum);
        #else
        sum = fma(f32(first + second), unit.scales[{{ 2 * group }}] * factors.x, sum);
        #endif
        #if layout.has_minimums
        sum = fma(-unit.minimums[{{ group }}], factors.y, sum);
        #endif
    }
    #endfor
    return sum;
}
#endif
#endfor

// `column` counts over the workgroup's panels.
fn total(row: u32, column: u32) -> f32 {
    var sum = 0.0;
    for (var segment = 0u; segment < SEGMENTS; segment++) {
        sum += partial_sums[row][(column / 16 * SEGMENTS + segment) * 16 + column % 16];
    }
    return sum;
}

#if activated
fn activate(x: f32) -> f32 {
    let is_silu = settings.activation == {{ ACTIVATIONS.index("silu") }};
    return x * sigmoid(select(1.59576912 * x * (1 + 0.044715 * x * x), x, is_silu));
}
#endif

// Of the tile that begins at `first`: a row, or a pair.
fn member(first: u32, index: u32) -> u32 {
    return {{ "routing.pairs[first + index]" if routed else "first + index" }};
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) task: vec3u, @builtin(local_invocation_index) thread: u32) {
    #if routed
    // There is a workgroup for every pair, and that of a tile's first does the tile.
    let choice = routing.choices[task.x];
    let own = choice.expert * settings.tasks + task.y - settings.first;
    if choice.place % TILE != 0 || own >= settings.held { return; }
    let first = choice.expert * MOST_ROWS + choice.place;
    let count = min(TILE, routing.counts[choice.expert] - choice.place);
    #else
    let own = task.y;
    let first = task.x * TILE;
    let count = min(TILE, select(plan.count, plan.scored, settings.scored != 0) - first);
    #endif

    let panel = panel_at(own * PANELS + thread / 16 / SEGMENTS);
    let column = thread % 16;
    let segment = thread / 16 % SEGMENTS;
    var bias = 0.0;
    if segment == 0 && column < panel.count {
        bias = bitcast<f32>(weights[panel.start + column / 4][column % 4]);
    }
    #for row in range(TILE)
    var sum{{ row }} = bias;
    let row{{ row }} = member(first, min({{ row }}, count - 1))
        {{ "/ settings.choices" if routed and activated }} * 11 * (settings.width / 32);
    #endfor

    #for layout in layouts
    if panel.kind == {{ layout.number }} {
        for (var index = segment; index < panel.units; index += SEGMENTS) {
            let unit = unpack_{{ layout.name }}(panel, column, index);
            #for row in range(TILE)
            if {{ row }} < count {
                sum{{ row }} = add_{{ layout.name }}(sum{{ row }}, unit, index, row{{ row }});
            }
            #endfor
        }
    }
    #endfor

    #for row in range(TILE)
    partial_sums[{{ row }}][thread] = sum{{ row }};
    #endfor
    workgroupBarrier();

    #if activated
    let row = thread / 32;
    var result = 0.0;
    if row < count {
        let up = select(1, total(row, 32 + thread % 32), settings.gated != 0);
        result = activate(total(row, thread % 32)) * up;
    }
    workgroupBarrier();
    partial_sums[row][thread % 32] = result;
    workgroupBarrier();
    if thread < count {
        {{ store_group("member(first, thread)", "panel.output / 32", "partial_sums[thread][%d]") }}
    }
    #else
    let row = thread / 16;
    if row < count && column < panel.count {
        var result = total(row, column) * settings.scale;
        if settings.cap != 0 { result = capped(vec4(result), settings.cap).x; }
        next[member(first, row) * settings.next_width + panel.output + column] = result;
    }
    #endif
}
