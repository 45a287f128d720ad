// What every shader shares. shaders.py says how these files become WGSL.
//
// A row's bits depend on no other row: no pipeline is specialised on the number of rows, and every
// float sum has one order. Nothing depends on the size of a subgroup.

struct Settings {  // assembly.py says what each is
    {% for key, type in settings.items() %}{{ key }}: {{ type }}, {% endfor %}
    vectors: array<vec4f>,
}

var<storage> settings: Settings;

const THREADS = {{ THREADS }}u;
const MOST_ROWS = {{ MOST_ROWS }}u;
const NONE = {{ NONE }}u;
const LOWEST = -1e30;  // WGSL promises no infinities

// The sum or the largest of every thread's value. All the threads of a workgroup must call these.
// `exchange` may be written straight after one, and needs a barrier before one.
var<workgroup> exchange: array<vec4f, THREADS>;
var<workgroup> sixteenths: array<vec4f, 16>;

#for name, step in [("sum_of_all", "result + %s"), ("max_of_all", "max(result, %s)")]
fn {{ name }}(thread: u32, own: vec4f) -> vec4f {
    exchange[thread] = own;
    workgroupBarrier();
    var result = own;
    if thread < 16 {
        #for i in range(16, THREADS, 16)
        result = {{ step % "exchange[thread + %d]" % i }};
        #endfor
        sixteenths[thread] = result;
    }
    workgroupBarrier();
    result = sixteenths[0];
    #for i in range(1, 16)
    result = {{ step % "sixteenths[%d]" % i }};
    #endfor
    return result;
}
#endfor

fn lane_sum(values: vec4f) -> f32 {
    return (values.x + values.y) + (values.z + values.w);
}

fn sigmoid(x: f32) -> f32 {
    return 1 / (1 + exp(-max(x, -80)));
}

// Some drivers' tanh overflows on large arguments.
fn capped(values: vec4f, cap: f32) -> vec4f {
    return cap * tanh(clamp(values / cap, vec4f(-15), vec4f(15)));
}

// Of one of the settings' vectors.
fn element(vector: u32, index: u32) -> f32 {
    return settings.vectors[vector + index / 4][index % 4];
}

// An RMSNorm is a vector of its size and its epsilon, which its weights follow.
fn norm_factor(norm: u32, squares: f32) -> f32 {
    return inverseSqrt(squares / settings.vectors[norm].x + settings.vectors[norm].y);
}
