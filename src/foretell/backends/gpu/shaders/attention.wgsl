// Attention, in two dispatches. A workgroup has one row, and up to four of the query heads that
// share a key head, one in each lane of its vectors.
//
// A span is THREADS positions, and a row's spans are always folded together in order. The first
// dispatch stores the new keys and values (task.z is 0), and meanwhile attends to the spans that
// earlier passes filled, all at once. The second attends to the rest, and folds. A span has the
// same bits in either.

var<storage> projected: array<f32>;
var<storage, read_write> cache: array<vec4u>;  // [slot][kv head][key, value][width], in f16
var<storage, read_write> spans: array<vec4f>;  // [row][task.y][span][top, sum, width]

#include "plan.wgsl"
#from "inputs.wgsl" import store_group
#include "inputs.wgsl"

var<workgroup> queries: array<vec4f, THREADS>;
var<workgroup> chances: array<vec4f, THREADS>;
var<workgroup> places: array<u32, THREADS>;  // of a span's values

// A softmax over some positions. Each thread has one element of the weighted sum of values.
struct Partial {
    top: vec4f,
    sum: vec4f,
    value: vec4f,
}

fn gathered(at: vec4u) -> vec4f {
    return vec4(projected[at.x], projected[at.y], projected[at.z], projected[at.w]);
}

// A thread's element of four heads, which lie `step` apart from `start` on.
fn normalized(start: u32, heads: vec4u, step: u32, vector: u32, thread: u32) -> vec4f {
    let own = min(thread, settings.dim - 1);
    let values = select(vec4f(), gathered(start + heads * step + own), thread == own);
    if vector == 0 { return values; }
    let size = u32(settings.vectors[vector].x);
    var squares = values * values;
    if size > settings.dim {  // it is over all the heads
        squares = vec4f();
        for (var i = start + thread; i < start + size; i += THREADS) {
            squares += projected[i] * projected[i];
        }
    }
    let at = (heads * settings.dim + own) % size;
    let sums = sum_of_all(thread, squares);
    var result = values;
    #for lane in "xyzw"
    result.{{ lane }} *= norm_factor(vector, sums.{{ lane }}) * element(vector + 1, at.{{ lane }});
    #endfor
    return result;
}

// The host computes the angles, since WGSL promises nothing for the sine of a large one.
fn rotated(values: vec4f, row: Row, thread: u32) -> vec4f {
    let pairs = settings.rotated;
    exchange[thread] = values;
    workgroupBarrier();
    var result = values;
    if thread < 2 * pairs {
        let at = row.angles + settings.angles + thread % pairs;
        let sine = bitcast<f32>(plan.words[at + pairs]);
        let other = exchange[(thread + pairs) % (2 * pairs)] * select(sine, -sine, thread < pairs);
        result = fma(values, vec4(bitcast<f32>(plan.words[at])), other);
    }
    workgroupBarrier();
    return result;
}

fn key_at(slot: u32, kv_head: u32) -> u32 {
    return (slot * settings.kv_heads + kv_head) * (settings.width / 4);
}

fn store(row: Row, start: u32, kv_head: u32, thread: u32) {
    let heads = vec4(kv_head);
    let key = normalized(start, heads, settings.dim, settings.key_norm, thread);
    let values = start + settings.kv_heads * settings.dim;
    let value = normalized(values, heads, settings.dim, 0, thread);
    let both = clamp(vec2(rotated(key, row, thread).x, value.x), vec2(-65504), vec2(65504));
    // To the nearest f16, since packing may round towards zero.
    exchange[thread] = bitcast<vec2f>((bitcast<vec2u>(both) + 0x1000) & vec2(0xffffe000)).xyxy;
    workgroupBarrier();
    if thread < settings.width / 4 {
        let at = 8 * thread % settings.width;
        let which = 8 * thread / settings.width;
        cache[key_at(row.slot, kv_head) + thread] = vec4(
            #for i in range(0, 8, 2)
            pack2x16float(vec2(exchange[at + {{ i }}][which], exchange[at + {{ i + 1 }}][which])),
            #endfor
        );
    }
}

fn score_of(key: u32) -> vec4f {
    var sum = vec4f();
    for (var at = 0u; at < settings.width; at += 32) {
        #for i in range(4)
        let words{{ i }} = cache[key + at / 8 + {{ i }}];
        #endfor
        #for i in range(16)
        let pair{{ i }} = unpack2x16float(words{{ i // 4 }}[{{ i % 4 }}]);
        sum = fma(queries[at + {{ 2 * i }}], pair{{ i }}.xxxx, sum);
        sum = fma(queries[at + {{ 2 * i + 1 }}], pair{{ i }}.yyyy, sum);
        #endfor
    }
    sum *= settings.scale;
    if settings.cap != 0 { sum = capped(sum, settings.cap); }
    return sum;
}

// A thread scores one position. Then it weighs four elements of every so-many-th value.
fn attend(row: Row, kv_head: u32, span: u32, oldest: u32, thread: u32) -> Partial {
    let last = min(row.position - span * THREADS, THREADS - 1);
    let position = clamp(span * THREADS + thread, oldest, row.position);
    let is_seen = position == span * THREADS + thread;
    let table = select(row.branch - row.trunk, row.table, position < row.trunk);
    let key = key_at(plan.words[table + position], kv_head);
    var score = vec4(LOWEST);
    if is_seen { score = score_of(key); }
    var partial = Partial(max_of_all(thread, score), vec4f(), vec4f());
    let chance = select(vec4f(), exp(score - partial.top), is_seen);
    chances[thread] = chance;
    places[thread] = key + settings.width / 8;
    partial.sum = sum_of_all(thread, chance);

    let quads = settings.width / 4;
    let segments = THREADS / quads;
    let quad = thread % quads;
    var sums: mat4x4f;
    for (var first = thread / quads; first <= last; first += 8 * segments) {
        #for i in range(8)
        {
            let own = first + {{ i }} * segments;
            let words = cache[places[min(own, last)] + quad / 2];
            let pair = select(words.xy, words.zw, quad % 2 == 1);
            let values = vec4(unpack2x16float(pair.x), unpack2x16float(pair.y));
            let weight = select(vec4f(), chances[min(own, last)], own <= last);
            #for k in range(4)
            sums[{{ k }}] = fma(weight, vec4(values[{{ k }}]), sums[{{ k }}]);
            #endfor
        }
        #endfor
    }
    #for k in range(4)
    exchange[thread] = sums[{{ k }}];
    workgroupBarrier();
    if thread < settings.width && thread % 4 == {{ k }} {
        for (var segment = 0u; segment < segments; segment++) {
            partial.value += exchange[segment * quads + thread / 4];
        }
    }
    workgroupBarrier();
    #endfor
    return partial;
}

fn folded(earlier: Partial, own: Partial) -> Partial {
    let top = max(earlier.top, own.top);
    let old = exp(earlier.top - top);
    let fresh = exp(own.top - top);
    let sum = fma(own.sum, fresh, earlier.sum * old);
    return Partial(top, sum, fma(own.value, fresh, earlier.value * old));
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) task: vec3u,
    @builtin(num_workgroups) tasks: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let row = plan.rows[task.x];
    let start = task.x * settings.stride;
    let step = settings.dim << settings.gated;  // a gate follows each query
    let kv_head = task.y % settings.kv_heads;
    let group = settings.heads / settings.kv_heads;
    let members = task.y / settings.kv_heads * 4 + vec4u(0, 1, 2, 3);
    let heads = kv_head * group + min(members, vec4(group - 1));
    let oldest = row.position + 1 - min(settings.window, row.position + 1);

    var first = oldest / THREADS;
    var last = row.position / THREADS;
    if settings.finishes == 0 {
        if task.z == 0 && task.y == kv_head {
            store(row, start + settings.heads * step, kv_head, thread);
        }
        if task.z <= first || task.z > row.ready { return; }
        first = task.z - 1;
        last = first;
    }

    let query = rotated(normalized(start, heads, step, settings.query_norm, thread), row, thread);
    let periods = f32(row.position / settings.growth_period);
    queries[thread] = query * (1 + settings.growth * log(1 + periods));
    workgroupBarrier();

    let index = min(thread, settings.width - 1);
    var whole = Partial(vec4(LOWEST), vec4f(), vec4f());
    for (var span = first; span <= last; span++) {
        let at = ((task.x * tasks.y + task.y) * plan.spans + span) * (2 + settings.width);
        var own: Partial;
        if settings.finishes != 0 && span < row.ready {
            own = Partial(spans[at], spans[at + 1], spans[at + 2 + index]);
        } else {
            own = attend(row, kv_head, span, oldest, thread);
        }
        whole = folded(whole, own);
        if settings.finishes == 0 && thread == index {
            spans[at + 2 + index] = own.value;
            if thread < 2 { spans[at + thread] = select(own.top, own.sum, thread == 1); }
        }
    }
    if settings.finishes == 0 { return; }

    var result = whole.value / whole.sum;
    if settings.gated != 0 && thread < settings.dim {
        let gates = gathered(start + heads * step + settings.dim + thread);
        result *= vec4(sigmoid(gates.x), sigmoid(gates.y), sigmoid(gates.z), sigmoid(gates.w));
    }
    exchange[thread] = result;
    workgroupBarrier();
    let lane = thread % 4;
    let at = thread / 4 * 32;
    if at < settings.width && members[lane] < group {
        let place = (heads[lane] * settings.width + at) / 32;
        {{ store_group("task.x", "place", "exchange[at + %d][lane]") }}
    }
}
