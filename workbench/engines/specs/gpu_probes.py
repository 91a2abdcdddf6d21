"""Each probe is a program that prints an engine's GPUs as JSON.

Only an engine's own library knows which devices its build can use, and the kernel must not import it.
A GPU is a list of its id, its free bytes, whether bfloat16 is fast on it, and its total bytes.
"""

TORCH_PROBE = """
import json, torch
found = []
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    try:
        free, total = torch.cuda.mem_get_info(index)
    except RuntimeError:  # full, or in another's exclusive use
        free, total = 0, None
    found.append([f"cuda:{index}", free, torch.cuda.get_device_capability(index)[0] >= 8, total])
if torch.backends.mps.is_available():
    found.append(["mps", torch.mps.recommended_max_memory(), torch.backends.mps.is_macos_or_newer(14, 0)])
print(json.dumps(found))
"""
MLX_PROBE = """
import json, mlx.core as mx
free = mx.device_info(mx.gpu)["max_recommended_working_set_size"] if mx.metal.is_available() else None
print(json.dumps([["mps", free, True, None]] if free else []))
"""
LLAMA_CPP_PROBE = """
import ctypes as c, json, llama_cpp
llama_cpp.llama_backend_init()
ggml = llama_cpp.llama_cpp._lib
ggml.ggml_backend_dev_get.restype, ggml.ggml_backend_dev_name.restype = c.c_void_p, c.c_char_p
by_type = {}
for index in range(ggml.ggml_backend_dev_count()):
    device, free, total = c.c_void_p(ggml.ggml_backend_dev_get(c.c_size_t(index))), c.c_size_t(), c.c_size_t()
    ggml.ggml_backend_dev_memory(device, c.byref(free), c.byref(total))
    name = ggml.ggml_backend_dev_name(device).decode()
    same = by_type.setdefault(ggml.ggml_backend_dev_type(device), [])
    label = f"{'cuda' if 'CUDA' in name else 'gpu'}:{len(same)}"
    same.append(["mps" if name.startswith(("MTL", "Metal")) else label, free.value, False, total.value])
print(json.dumps(by_type.get(1) or by_type.get(2, [])))  # as it does: discrete GPUs, or else integrated
"""
