// Whoever computes a product's inputs also rounds them, so that takes no dispatch of its own.
//
// A row of inputs is its floats, for weights that are floats. Then, for each group of 32, it has
// the 8-bit levels in two vectors, and a third with their scale and their sum. The width is a
// multiple of 64.

var<storage, read_write> next: array<vec4u>;

fn next_row(row: u32) -> u32 {
    return row * 11 * (settings.next_width / 32);
}

fn store_group(row: u32, group: u32, values: array<vec4f, 8>) {
    var sizes = vec4f(1e-30);
    #for i in range(8)
    next[next_row(row) + 8 * group + {{ i }}] = bitcast<vec4u>(values[{{ i }}]);
    sizes = max(sizes, abs(values[{{ i }}]));
    #endfor
    let scale = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)) / 127;
    let inverse = 1 / scale;
    var sums = vec4i();
    #for i in range(8)
    let levels{{ i }} = vec4i(round(values[{{ i }}] * inverse));
    let word{{ i }} = pack4xI8(levels{{ i }});
    sums += levels{{ i }};
    #endfor
    let at = next_row(row) + settings.next_width / 4 + 3 * group;
    next[at] = vec4(word0, word1, word2, word3);
    next[at + 1] = vec4(word4, word5, word6, word7);
    next[at + 2] = bitcast<vec4u>(vec4(scale, scale * f32(dot(sums, vec4i(1))), 0, 0));
}

#macro store_group(row, group, value)
store_group({{ row }}, {{ group }}, array(
    #for i in range(0, 32, 4)
    vec4f({% for k in range(i, i + 4) %}{{ value % k }}, {% endfor %}),
    #endfor
));
#endmacro
