// What the host reads of a row of logits; logits.py says what it makes of that. A thread takes one
// bucket, which is every BUCKETS-th token.

struct Bucket {
    tokens: vec2u,  // its best two. Of equal ones, the lower id comes first
    logits: vec2f,
    bound: f32,  // its third best logit
    rest: f32,  // the sum of exp(logit - bound) over all but the best two
}

var<storage> logits: array<f32>;
var<storage, read_write> summaries: array<Bucket>;

const BUCKETS = {{ BUCKETS }}u;

fn logit_of(row: u32, token: u32) -> f32 {
    let logit = logits[row * settings.count + min(token, settings.count - 1)];
    return select(LOWEST, logit, token < settings.count);
}

fn with_token(bucket: Bucket, token: u32, logit: f32) -> Bucket {
    let best = bucket.logits;
    if logit > best.x {
        return Bucket(vec2(token, bucket.tokens.x), vec2(logit, best.x), best.y, 0);
    }
    if logit > best.y {
        return Bucket(vec2(bucket.tokens.x, token), vec2(best.x, logit), best.y, 0);
    }
    return Bucket(bucket.tokens, best, max(bucket.bound, logit), 0);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) task: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = task.y * THREADS + thread;
    var bucket = Bucket(vec2(NONE), vec2(LOWEST), LOWEST, 0);
    #for is_summing in (false, true)
    for (var first = index; first < settings.count; first += 8 * BUCKETS) {
        // Eight loads are under way at once.
        #for i in range(8)
        let token{{ i }} = first + {{ i }} * BUCKETS;
        let logit{{ i }} = logit_of(task.x, token{{ i }});
        #endfor
        #for i in range(8)
        #if is_summing
        if token{{ i }} < settings.count && all(bucket.tokens != vec2(token{{ i }})) {
            bucket.rest += exp(logit{{ i }} - bucket.bound);
        }
        #else
        bucket = with_token(bucket, token{{ i }}, logit{{ i }});
        #endif
        #endfor
    }
    #endfor
    summaries[task.x * BUCKETS + index] = bucket;
}
