"""Each probe is a program that prints an engine's GPUs as JSON.

Only an engine's own library knows which devices its build can use, and the kernel must not import it.
A probe prints `devices`, each with the fields of a Device, and may add what its build is made for: `cuda`, a
version, and `min_capability`. Its argument has the free bytes of NVIDIA's cards by their UUID, since asking
CUDA would make a context on each card, other people's too.
"""

TORCH_PROBE = """
import json, re, sys, torch
known, found = json.loads(sys.argv[1]), []
is_nvidia = bool(torch.version.cuda)
built_for = [int(re.sub(r"\\D", "", name)) for name in torch.cuda.get_arch_list()] if is_nvidia else []
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    card = torch.cuda.get_device_properties(index)
    capability = 10 * card.major + card.minor
    if capability < min(built_for, default=0):
        continue
    try:
        free = known[name] if (name := f"GPU-{card.uuid}") in known else torch.cuda.mem_get_info(index)[0]
    except RuntimeError:  # full, or in another's exclusive use
        free = 0
    facts = [card.major >= 8, card.total_memory, capability if is_nvidia else None]
    found.append([f"cuda:{index}", free, *facts])
if torch.backends.mps.is_available():
    found.append(["mps", torch.mps.recommended_max_memory(), torch.backends.mps.is_macos_or_newer(14, 0)])
print(json.dumps({"devices": found, "cuda": torch.version.cuda, "min_capability": min(built_for, default=0)}))
"""
MLX_PROBE = """
import json, mlx.core as mx
free = mx.device_info(mx.gpu)["max_recommended_working_set_size"] if mx.metal.is_available() else None
print(json.dumps({"devices": [["mps", free, True]] if free else []}))
"""
LLAMA_CPP_PROBE = """
import ctypes as c, json, sys, uuid, llama_cpp
llama_cpp.llama_backend_init()
known, ggml = json.loads(sys.argv[1]), llama_cpp.llama_cpp._lib
ggml.ggml_backend_dev_get.restype, ggml.ggml_backend_dev_name.restype = c.c_void_p, c.c_char_p
def memory(device, name):
    if known and name.startswith("CUDA"):
        c.CDLL("libcuda.so.1").cuDeviceGetUuid_v2(raw := c.create_string_buffer(16), int(name[4:]))
        if (card := f"GPU-{uuid.UUID(bytes=raw.raw)}") in known:
            return known[card], None
    free, total = c.c_size_t(), c.c_size_t()
    ggml.ggml_backend_dev_memory(device, c.byref(free), c.byref(total))
    return free.value, total.value
by_type = {}
for index in range(ggml.ggml_backend_dev_count()):
    device = c.c_void_p(ggml.ggml_backend_dev_get(c.c_size_t(index)))
    name = ggml.ggml_backend_dev_name(device).decode()
    same, (free, total) = by_type.setdefault(ggml.ggml_backend_dev_type(device), []), memory(device, name)
    label = f"{'cuda' if 'CUDA' in name else 'gpu'}:{len(same)}"
    same.append(["mps" if name.startswith(("MTL", "Metal")) else label, free, False, total])
print(json.dumps({"devices": by_type.get(1) or by_type.get(2, [])}))  # as it does: discrete, else integrated
"""
