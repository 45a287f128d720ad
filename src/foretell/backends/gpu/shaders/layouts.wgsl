// Reads the panels that layouts.py makes. A thread takes a unit of one output's weights at a time:
// 64 quantized ones, or 16 floats. Sixteen neighbouring threads read 256 bytes in a row.

// It begins with an entry for each of its panels.
var<storage> weights: array<vec4u>;

struct Panel {
    start: u32,   // of its biases, which its blocks follow
    kind: u32,    // its layout's number
    units: u32,
    output: u32,  // its first,
    count: u32,   // and how many it has
}

fn panel_at(index: u32) -> Panel {
    let entry = weights[index];
    return Panel(entry.x, entry.y & 255, entry.y >> 8, entry.z, entry.w);
}

// weight = scale * level - minimum
struct Unit {
    levels: array<vec4u, 4>,  // signed bytes
    scales: vec4f,            // for each 16
    minimums: vec2f,          // for each 32
}

// Scales are often subnormal, and unpack2x16float may make zeros of those.
fn halves(word: u32) -> vec2f {
    let bits = vec2(word, word >> 16);
    let exponents = (bits >> vec2(10)) & vec2(31);
    let fractions = (bits & vec2(1023)) | (min(exponents, vec2(1)) << vec2(10));
    let signs = (bits & vec2(0x8000)) << vec2(16);
    return vec2f(fractions) * bitcast<vec2f>(signs | ((max(exponents, vec2(1)) + 102) << vec2(23)));
}

// Of each byte, the bits in `mask` after a shift.
fn bits_of(words: vec4u, shift: u32, mask: u32) -> vec4u {
    return (words >> vec4(shift)) & vec4(mask * 0x01010101);
}

// Subtracts from each byte.
fn centered(levels: vec4u, middle: u32) -> vec4u {
    return (levels + (128 - middle) * 0x01010101) ^ vec4(0x80808080);
}

// Sixteen bits, each as the fifth of a byte.
fn spread(bits: u32) -> vec4u {
    return (((vec4(bits) >> vec4u(0, 4, 8, 12)) & vec4(15)) * 0x02040810) & vec4(0x10101010);
}

#for layout in layouts if layout.is_float
fn unpack_{{ layout.name }}(panel: Panel, column: u32, index: u32) -> mat4x4f {
    let at = panel.start + 4 + index * {{ layout.block_bytes }} + column;
    var unit: mat4x4f;
    #for i in range(4)
    #if layout.name == "f32"
    unit[{{ i }}] = bitcast<vec4f>(weights[at + {{ 16 * i }}]);
    #else
    let pair{{ i }} = weights[at + {{ i // 2 * 16 }}].{{ "zw" if i % 2 else "xy" }};
    #if layout.name == "f16"
    unit[{{ i }}] = vec4(unpack2x16float(pair{{ i }}.x), unpack2x16float(pair{{ i }}.y));
    #else
    unit[{{ i }}] = bitcast<vec4f>((pair{{ i }}.xxyy << vec4u(16, 0, 16, 0)) & vec4(0xffff0000));
    #endif
    #endif
    #endfor
    return unit;
}
#endfor

#for layout in layouts if not layout.is_float
fn unpack_{{ layout.name }}(panel: Panel, column: u32, index: u32) -> Unit {
    let block = panel.start + 4 + index / 4 * {{ layout.block_bytes }};
    let at = block + column;  // the block's next 16 bytes are 16 vectors further on
    let quarter = index % 4;
    var unit: Unit;

    #if layout.name in ("Q4_K", "Q5_K")
    let header = weights[at];
    let early = header.yz & vec2(0x3f3f3f3f);
    let late = (vec2(header.w, header.w >> 4) & vec2(0x0f0f0f0f))
        | ((header.yz >> vec2(2)) & vec2(0x30303030));
    let steps = select(early, late, quarter > 1) >> vec2(quarter % 2 * 16);
    let factors = halves(header.x);
    unit.scales = factors.x * vec4f((steps.xxxx >> vec4u(0, 0, 8, 8)) & vec4(255));
    unit.minimums = factors.y * vec2f((steps.yy >> vec2u(0, 8)) & vec2(255));
    #for i in range(4)
    let low{{ i }} = weights[at + 32 * quarter + {{ layout.block_bytes - 128 + i % 2 * 16 }}];
    unit.levels[{{ i }}] = bits_of(low{{ i }}, {{ i // 2 * 4 }}, 15);
    #if layout.name == "Q5_K"
    let high{{ i }} = weights[at + {{ 16 + i % 2 * 16 }}];
    unit.levels[{{ i }}] |= bits_of(high{{ i }}, 2 * quarter + {{ i // 2 }}, 1) << vec4(4);
    #endif
    #endfor

    #elif layout.name == "Q6_K"
    let scale = halves(weights[block + 208 + column / 4][column % 4]).x;
    unit.scales = scale * vec4f(unpack4xI8(weights[at + 192][quarter]));
    let shift = quarter % 2 * 4;
    #for i in range(4)
    let low{{ i }} = bits_of(weights[at + quarter / 2 * 64 + {{ 16 * i }}], shift, 15);
    let high{{ i }} = weights[at + quarter / 2 * 32 + {{ 128 + i % 2 * 16 }}];
    let top{{ i }} = bits_of(high{{ i }}, shift + {{ i // 2 * 2 }}, 3) << vec4(4);
    unit.levels[{{ i }}] = centered(low{{ i }} | top{{ i }}, 32);
    #endfor

    #else
    // Eight of the file's blocks: their scales, any numbers to add, any fifth bits, their levels.
    unit.scales = halves(weights[at][quarter]).xxyy;
    #if layout.has_minimums
    unit.minimums = -halves(weights[at + 16][quarter]);
    #endif
    #for i in range(4)
    #if layout.name == "Q8_0"
    unit.levels[{{ i }}] = weights[at + 64 * quarter + {{ 16 + 16 * i }}];
    #else
    let low{{ i }} = weights[at + 32 * quarter + {{ layout.block_bytes - 128 + i // 2 * 16 }}];
    unit.levels[{{ i }}] = bits_of(low{{ i }}, {{ i % 2 * 4 }}, 15);
    #if layout.name in ("Q5_0", "Q5_1")
    let high{{ i }} = weights[at + quarter / 2 * 16 + {{ layout.block_bytes - 160 }}];
    unit.levels[{{ i }}] |= spread(high{{ i }}[quarter % 2 * 2 + {{ i // 2 }}] >> {{ i % 2 * 16 }});
    #endif
    #if not layout.has_minimums
    unit.levels[{{ i }}] = centered(unit.levels[{{ i }}], {{ 8 if layout.name == "Q4_0" else 16 }});
    #endif
    #endif
    #endfor
    #endif
    return unit;
}
#endfor
