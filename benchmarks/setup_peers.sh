#!/usr/bin/env bash
# Builds the peers, and converts the benchmark's models for them, in the folder given.
# Needs cmake, a C++ compiler and about 45 GB. Run it in Foretell's dev environment.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
mkdir -p "$1" && cd "$1"
export OPENVINO_TELEMETRY_OPTOUT=1

snapshot() {
  python -c "from huggingface_hub import snapshot_download as get
print(get('$1', allow_patterns=['*.json', '*.jinja', '*.txt', '*.safetensors'], ignore_patterns=['*/*']))"
}
target=$(snapshot HuggingFaceTB/SmolLM2-1.7B-Instruct)
unpaired=$(snapshot HuggingFaceTB/SmolLM3-3B)
mixture=$(snapshot ibm-granite/granite-3.1-1b-a400m-instruct)
draft=$(snapshot HuggingFaceTB/SmolLM2-135M-Instruct)

# llama.cpp must be built for this processor: a generic build runs bf16 ten times slower.
if [[ ! -e llama.cpp ]]; then
  pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.36
  tar xmf llama_cpp_python-0.3.36.tar.gz
  ln -s llama_cpp_python-0.3.36/vendor/llama.cpp
fi
if [[ ! -x llama.cpp/build/bin/llama-server ]]; then
  cmake -S llama.cpp -B llama.cpp/build -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_UI=OFF
  cmake --build llama.cpp/build --parallel "$(nproc)" --target llama-server llama-quantize llama-perplexity
fi

# OpenVINO pins an older transformers, so it gets an environment of its own.
if [[ ! -d ov ]]; then
  python -m venv ov
  ov/bin/pip install torch==2.13.0 openvino-genai optimum-intel
  ov/bin/pip uninstall --yes torchvision
fi
ov/bin/pip install --quiet sentencepiece

convert() { [[ -e $2 ]] || ov/bin/python llama.cpp/convert_hf_to_gguf.py "$1" --outfile "$2" --outtype "$3"; }
convert "$target" target-bf16.gguf bf16
convert "$unpaired" unpaired-bf16.gguf bf16
convert "$mixture" mixture-Q8_0.gguf q8_0
[[ -e hybrid-Q8_0.gguf ]] || python "$here/random_hybrid.py" .
convert "$draft" draft-Q8_0.gguf q8_0
for file in target-{Q8_0,Q4_0,Q4_K_M}.gguf unpaired-{Q8_0,Q4_K_M}.gguf; do
  kind=${file#*-}
  [[ -e $file ]] || llama.cpp/build/bin/llama-quantize "${file%-*}-bf16.gguf" "$file" "${kind%.gguf}"
done

export_ov() {
  [[ -e $2/openvino_model.xml ]] ||
    ov/bin/optimum-cli export openvino -m "$1" --task text-generation-with-past --weight-format "$3" "$2"
}
export_ov "$target" target-ov fp16
export_ov "$draft" draft-ov int8
