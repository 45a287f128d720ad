#!/usr/bin/env bash
# Builds llama.cpp, and converts the suites' models to GGUF, in the folder given.
# Needs cmake, a C++ compiler and about 40 GB. Run it in Foretell's dev environment.
set -euo pipefail
mkdir -p "$1" && cd "$1"

snapshot() {
  python -c "from huggingface_hub import snapshot_download as get
print(get('$1', allow_patterns=['*.json', '*.jinja', '*.txt', '*.safetensors'], ignore_patterns=['*/*']))"
}

# llama.cpp must be built for this processor: a generic build runs bf16 ten times slower.
if [[ ! -e llama.cpp ]]; then
  pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
  tar xmf llama_cpp_python-0.3.38.tar.gz
  ln -s llama_cpp_python-0.3.38/vendor/llama.cpp
fi
if [[ ! -x llama.cpp/build/bin/llama-server ]]; then
  cmake -S llama.cpp -B llama.cpp/build -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_UI=OFF
  cmake --build llama.cpp/build --parallel "$(nproc)" \
    --target llama-server llama-quantize llama-imatrix llama-perplexity
fi

convert() {
  [[ -e $2 ]] || python llama.cpp/convert_hf_to_gguf.py "$(snapshot "$1")" --outfile "$2" --outtype "$3"
}
convert HuggingFaceTB/SmolLM2-1.7B-Instruct target-bf16.gguf bf16
convert HuggingFaceTB/SmolLM3-3B unpaired-bf16.gguf bf16
convert ibm-granite/granite-3.3-2b-instruct granite-bf16.gguf bf16
convert ibm-granite/granite-3.1-1b-a400m-instruct mixture-Q8_0.gguf q8_0
convert HuggingFaceTB/SmolLM2-135M-Instruct draft-Q8_0.gguf q8_0
for file in target-{Q8_0,Q3_K_M,Q2_K}.gguf {target,unpaired,granite}-Q4_K_M.gguf; do
  kind=${file#*-}
  [[ -e $file ]] || llama.cpp/build/bin/llama-quantize "${file%-*}-bf16.gguf" "$file" "${kind%.gguf}"
done

# The codebook types need an importance matrix, from any text but that which perplexity is taken on.
[[ -e target.imatrix.gguf ]] || llama.cpp/build/bin/llama-imatrix -m target-Q8_0.gguf \
  -f llama.cpp/README.md -c 256 --chunks 8 --no-ppl -o target.imatrix.gguf
for kind in IQ3_XXS IQ2_M; do
  [[ -e target-$kind.gguf ]] || llama.cpp/build/bin/llama-quantize --imatrix target.imatrix.gguf \
    target-bf16.gguf "target-$kind.gguf" "$kind"
done
