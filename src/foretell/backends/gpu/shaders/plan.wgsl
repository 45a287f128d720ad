// All that changes from one pass to the next. plan.py writes it.

struct Row {
    token: u32,
    position: u32,
    slot: u32,    // for its key and value
    record: u32,  // for its inputs to the delta nets
    trunk: u32,   // the slots of its first so many positions lie
    table: u32,   // from this word on,
    branch: u32,  // and the rest, which end with its own, from this one on
    ready: u32,   // spans of positions that earlier passes have filled, up to the plan's `spans`
    angles: u32,  // the word at which its cosines and sines begin
}

struct Plan {
    count: u32,   // of the rows
    scored: u32,  // how many of them need logits; the first words say which
    spans: u32,
    walks: u32,   // the word at which the delta nets' walks begin
    rows: array<Row, MOST_ROWS>,
    words: array<u32>,
}

var<storage> plan: Plan;
