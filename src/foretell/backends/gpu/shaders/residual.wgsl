// All that lies between two blocks. A workgroup takes one row:
//
//   residual += scale * after(the last block's outputs)
//   the next block's inputs = before(residual)
//
// `routes`: the next block is a mixture, so it also chooses the row's experts.

var<storage> outputs: array<vec4f>;
var<storage, read_write> residual: array<vec4f>;

#include "plan.wgsl"
#include "inputs.wgsl"
#set count_type = "atomic<u32>"
#include "routing.wgsl"
var<storage, read_write> routing: Routing;

fn output_of(row: u32, index: u32) -> vec4f {
    var sum = vec4f();
    for (var pair = row * settings.terms; pair < (row + 1) * settings.terms; pair++) {
        var weight = 1.0;
        if settings.weighted != 0 { weight = routing.choices[pair].weight; }
        sum = fma(outputs[pair * (settings.next_width / 4) + index], vec4(weight), sum);
    }
    return sum;
}

#if routes
var<workgroup> logits: array<f32, {{ MOST_EXPERTS }}>;
var<workgroup> chosen: array<u32, {{ MOST_CHOICES }}>;

// Integers in the order of the floats, so that even NaNs give each expert a rank of its own.
fn merit(expert: u32) -> i32 {
    let bits = bitcast<i32>(logits[expert]);
    return select(bits, -(bits & 0x7fffffff), bits < 0);
}

fn route(row: u32, thread: u32) {
    let count = settings.logits;
    let segments = {{ MOST_EXPERTS }} / count;
    for (var item = thread; item < segments * count; item += THREADS) {
        var sums = vec4f();
        for (var at = item / count * 8; at < settings.next_width / 4; at += segments * 8) {
            let first = settings.router + at * count + item % count;
            #for i in range(8)
            let weights{{ i }} = settings.vectors[first + {{ i }} * count];
            sums = fma(weights{{ i }}, bitcast<vec4f>(next[next_row(row) + at + {{ i }}]), sums);
            #endfor
        }
        logits[item] = lane_sum(sums);
    }
    workgroupBarrier();
    for (var own = thread; own < count; own += THREADS) {
        for (var segment = 1u; segment < segments; segment++) {
            logits[own] += logits[segment * count + own];
        }
    }
    workgroupBarrier();
    for (var own = thread; own < settings.experts; own += THREADS) {
        var rank = 0u;
        for (var other = 0u; other < settings.experts; other++) {
            rank += u32(merit(other) > merit(own) || (merit(other) == merit(own) && other < own));
        }
        if rank < settings.routed { chosen[rank] = own; }
    }
    workgroupBarrier();
    if thread >= settings.choices { return; }
    var expert = settings.experts;  // the shared one
    var weight = select(1, sigmoid(logits[expert]), count > expert);
    if thread < settings.routed {
        let normalize = settings.normalize != 0;
        let top = logits[chosen[0]];
        var sum = 0.0;
        for (var i = 0u; i < select(settings.experts, settings.routed, normalize); i++) {
            sum += exp(logits[select(i, chosen[i % settings.routed], normalize)] - top);
        }
        expert = chosen[thread];
        weight = exp(logits[expert] - top) / sum;
    }
    let pair = row * settings.choices + thread;
    let place = atomicAdd(&routing.counts[expert], 1);
    routing.choices[pair] = Choice(expert, place, weight);
    routing.pairs[expert * MOST_ROWS + place] = pair;
}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) task: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = select(task.x, plan.words[task.x], settings.scored != 0);
    let start = row * (settings.next_width / 4);

    var scale = settings.scale;
    if settings.after != 0 {
        var squares = vec4f();
        for (var i = thread; i < settings.size; i += THREADS) {
            let values = output_of(row, i);
            squares = fma(values, values, squares);
        }
        scale *= norm_factor(settings.after, lane_sum(sum_of_all(thread, squares)));
    }
    var squares = vec4f();
    for (var i = thread; i < settings.size; i += THREADS) {
        var factors = vec4(scale);
        if settings.after != 0 { factors *= settings.vectors[settings.after + 1 + i]; }
        let values = fma(output_of(row, i), factors, residual[start + i]);
        residual[start + i] = values;
        squares = fma(values, values, squares);
    }
    storageBarrier();

    let factor = norm_factor(settings.before, lane_sum(sum_of_all(thread, squares)));
    for (var group = thread; 8 * group < settings.size; group += THREADS) {
        var values: array<vec4f, 8>;
        for (var i = 0u; i < 8; i++) {
            let weights = factor * settings.vectors[settings.before + 1 + 8 * group + i];
            values[i] = residual[start + 8 * group + i];
            if settings.before != 0 { values[i] *= weights; }
        }
        store_group(task.x, group, values);
    }

    #if routes
    storageBarrier();
    route(row, thread);
    #else
    for (var expert = thread; task.x == 0 && expert < {{ MOST_EXPERTS }}; expert += THREADS) {
        atomicStore(&routing.counts[expert], 0);  // for the next mixture
    }
    #endif
}
