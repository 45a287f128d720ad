// Which experts the rows of a pass have chosen. A pair is a row with one of its choices.

struct Choice {
    expert: u32,
    place: u32,  // among the pairs that chose it. It varies from run to run, and changes no bit
    weight: f32,
}

struct Routing {
    counts: array<{{ count_type }}, {{ MOST_EXPERTS }}>,
    choices: array<Choice, MOST_ROWS * {{ MOST_CHOICES }}>,
    pairs: array<u32>,  // [expert][place]
}
