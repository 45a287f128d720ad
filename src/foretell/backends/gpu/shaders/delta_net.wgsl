// The gated delta net, in two dispatches. The first stores each row's inputs as its record.
//
// In the second, a workgroup takes one value head along one walk: from a stored state, through the
// kept tokens that the state lacks, and down to one leaf of the tree. The state stays in registers,
// and every token of a prompt, a tree or plain decoding takes the same step.
//
// A thread has one column of the state, and `quads` times four of its keys.

var<storage> projected: array<f32>;
var<storage, read_write> records: array<f32>;
var<storage, read_write> states: array<vec4f>;  // [slot][head][quad][thread]

#include "plan.wgsl"
#from "inputs.wgsl" import store_group
#include "inputs.wgsl"

var<workgroup> keys: array<vec2f, THREADS>;  // each with its query

fn input_of(row: u32, index: u32) -> f32 {
    return projected[row * settings.stride + u32(element(settings.order, index))];
}

// `step` is the word that names the token's record. The words before it name the tokens before.
fn convolved(step: u32, channel: u32) -> f32 {
    let channels = settings.recorded - 2 * settings.heads;
    var sum = 0.0;
    #for tap in range(taps)
    let record{{ tap }} = plan.words[step - {{ taps - 1 - tap }}];
    if record{{ tap }} != NONE {
        let weight = element(settings.convolution, {{ tap }} * channels + channel);
        sum = fma(weight, records[record{{ tap }} * settings.recorded + channel], sum);
    }
    #endfor
    return sum * sigmoid(sum);
}

// A GPU's logarithm is too coarse near 1.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * (1 - small * (0.5 - small * (1.0 / 3 - small / 4)));
    return max(x, 0) + select(log(1 + small), series, small < 0.03);
}

// Over the threads that share a column.
fn column_sum(own: f32, thread: u32) -> f32 {
    exchange[thread] = vec4(own);
    workgroupBarrier();
    var sum = 0.0;
    for (var part = 0u; part < THREADS / settings.width; part++) {
        sum += exchange[part * settings.width + thread % settings.width].x;
    }
    workgroupBarrier();
    return sum;
}

// Four of the keys (`which` is 0) or the queries.
fn quad_of(first: u32, which: u32) -> vec4f {
    let at = min(first, THREADS - 4);
    return vec4(keys[at][which], keys[at + 1][which], keys[at + 2][which], keys[at + 3][which]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) task: vec3u, @builtin(local_invocation_index) thread: u32) {
    if settings.walks == 0 {
        let index = task.y * THREADS + thread;
        if index < settings.recorded {
            records[plan.rows[task.x].record * settings.recorded + index] = input_of(task.x, index);
        }
        return;
    }
    // A walk is the slots of its first state and of its last, either of which may be none; the
    // number of its steps; and the word at which their records begin. Their rows follow those.
    let walk = plan.walks + 4 * task.x;
    let source = plan.words[walk];
    let destination = plan.words[walk + 1];
    let count = plan.words[walk + 2];
    let steps = plan.words[walk + 3];

    let head = task.y;
    let in_runs = head / (settings.heads / settings.key_heads);
    let key_head = select(in_runs, head % settings.key_heads, settings.tiled != 0);
    let key_channels = settings.key_heads * settings.key_dim;
    let column = thread % settings.width;
    let first = thread / settings.width * {{ 4 * quads }};  // of its keys
    let own = head * {{ quads }} * THREADS + thread;
    let state_size = settings.heads * {{ quads }} * THREADS;

    var state: array<vec4f, {{ quads }}>;
    if source != NONE {
        #for i in range(quads)
        state[{{ i }}] = states[source * state_size + own + {{ i }} * THREADS];
        #endfor
    }
    for (var step = steps; step < steps + count; step++) {
        var pair = vec2f();
        if thread < settings.key_dim {
            let channel = key_head * settings.key_dim + thread;
            pair = vec2(convolved(step, key_channels + channel), convolved(step, channel));
        }
        let lengths = sum_of_all(thread, (pair * pair).xyxy).xy + 1e-6;
        keys[thread] = pair * inverseSqrt(lengths * vec2(1, f32(settings.key_dim)));
        workgroupBarrier();

        var value = 0.0;
        if column < settings.dim {
            value = convolved(step, 2 * key_channels + head * settings.dim + column);
        }
        let controls = (plan.words[step] + 1) * settings.recorded - 2 * settings.heads + head;
        let time = softplus(records[controls + settings.heads] + element(settings.biases, head));
        let decay = exp(element(settings.rates, head) * time);

        var sums = vec4f();
        #for i in range(quads)
        sums = fma(state[{{ i }}], quad_of(first + {{ 4 * i }}, 0), sums);
        #endfor
        let recalled = column_sum(lane_sum(sums), thread);
        let change = vec4(fma(-recalled, decay, value) * sigmoid(records[controls]));
        sums = vec4f();
        #for i in range(quads)
        state[{{ i }}] = fma(quad_of(first + {{ 4 * i }}, 0), change, state[{{ i }}] * decay);
        sums = fma(state[{{ i }}], quad_of(first + {{ 4 * i }}, 1), sums);
        #endfor

        let row = plan.words[step + count];
        if row == NONE { continue; }
        var result = select(0, column_sum(lane_sum(sums), thread), thread < settings.dim);
        result *= norm_factor(settings.norm, sum_of_all(thread, vec4(result * result)).x);
        if thread < settings.dim {
            let gate = input_of(row, settings.recorded + head * settings.dim + thread);
            result *= element(settings.norm + 1, thread) * gate * sigmoid(gate);
        }
        exchange[thread] = vec4(result);
        workgroupBarrier();
        if 32 * thread < settings.width {
            let place = head * settings.width / 32 + thread;
            {{ store_group("row", "place", "exchange[32 * thread + %d].x") }}
        }
        workgroupBarrier();
    }
    if destination != NONE {
        #for i in range(quads)
        states[destination * state_size + own + {{ i }} * THREADS] = state[{{ i }}];
        #endfor
    }
}
