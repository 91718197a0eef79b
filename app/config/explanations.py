"""What each setting does, for the settings screen. A test holds this against the two records."""

SECTIONS: dict[str, dict[str, str]] = {
    "The app": {
        "theme": "The colours. ansi-dark and ansi-light use your terminal's own.",
        "idle_unload_minutes": "Frees the model's memory after this many minutes with no key and no reply. "
        "The next message loads it again. auto: never.",
        "models_dir": "The folder that downloads and imports go into. Models in the old one are not moved.",
        "model_folders": "More folders to search for GGUF files, which are used in place.",
    },
    "Memory": {
        "context": "How many tokens a chat can hold. More takes more memory. auto: what fits.",
        "kv_type": "The cache's format. q8_0 halves its memory at a small cost in accuracy. "
        "The Triton engine takes f16 and q8_0.",
        "vram_budget": "The most VRAM that a load may plan on, such as 12GiB. auto: what is free.",
        "ram_budget": "The most RAM that a load may plan on, such as 24GiB. auto: what is free.",
        "checkpoint_budget": "RAM for a recurrent model's checkpoints, which spare it reading a chat again.",
        "memory_check": "off loads a model that the memory plan would refuse. That can freeze the PC.",
    },
    "Sampling": {
        "temperature": "Higher is more varied. 0 always takes the likeliest token.",
        "top_k": "Draws from this many of the likeliest tokens. 0 keeps all.",
        "top_p": "Draws from the likeliest tokens that together have this probability.",
        "min_p": "Leaves out tokens under this share of the likeliest one's probability.",
        "repetition_penalty": "Above 1, makes each of the last 64 tokens less likely to come again.",
        "presence_penalty": "Is subtracted from the logit of each of the last 64 tokens.",
        "seed": "Repeats a reply on one engine. auto: random.",
        "max_tokens": "Ends a reply after this many tokens. auto: the rest of the context.",
        "stop": r"Ends the answer before any of these texts. Write \n for a new line.",
    },
    "Where a model runs": {
        "engine": "Our Triton kernels, or llama.cpp. auto: the faster one for this model on this card.",
        "runtime": "vulkan, rocm, hip, or app for redkiln's own environment. auto: the fastest.",
        "gpu": "A number from the doctor, a PCI address, part of a name, or none for the CPU. "
        "auto: the discrete card with most memory.",
        "gpu_layers": "How many layers llama.cpp puts on the GPU. auto: as many as fit.",
        "threads": "CPU threads. auto: the physical cores.",
        "preset": "The card's starting values, by name. auto: the one for your card.",
        "profile": "off leaves out what the tuner adopted.",
    },
    "Speed": {
        "prefill_chunk": "How many tokens of a prompt are read at once. A stop waits for the chunk.",
        "flash_attention": "Attention in one pass. Only llama.cpp can turn it off.",
        "load_mode": "none reads the file, and mmap maps it. llama.cpp only.",
        "graph": "Replays a decode step as one graph. Triton only.",
        "prefill_gemm": "Whose matrix product reads a prompt: ours, or rocBLAS's or cuBLAS's. Triton only.",
        "prefill_attention": "Whose attention reads a prompt: ours, or torch's. Triton only.",
        "wide_loads": "Loads twice as much at once from a matrix that exceeds L2. Triton only.",
        "stagger": "Starts each program at its own column, where rows would share memory channels. Triton only.",
        "persistent_kernel": "Runs a dense feed-forward in one launch. Triton only.",
        "speculation": "Checks several guessed tokens in one step. lookup guesses from earlier text, mtp with the "
        "model's own draft layer.",
        "draft_tokens": "How many tokens a guess holds, 1 to 7.",
    },
    "Experts outside VRAM": {
        "expert_cache": "VRAM for a cache of a mixture's most used experts, such as 8GiB. auto: what is left.",
        "expert_offload": "layers computes the experts in RAM on the CPU; cache fetches them. llama.cpp only.",
        "cpu_expert_layers": "How many layers keep their experts in RAM. auto: the fewest that fit. llama.cpp only.",
        "expert_cpu_share": "The share of the cache's misses that the CPU computes. llama.cpp only.",
        "tail_skip": "Leaves out light experts that miss the cache, up to this share of a token's weight. "
        "It changes answers: grade it first. Triton only.",
    },
    "Keys": {"keys": "One key, or several with commas between them, such as ctrl+t or f9."},
    "Kernel tiles": {"tiles": "A kernel's block sizes, which the tuner tries for you. Triton only."},
    "Start-up variables": {"env": "Set for the engine's process. unset removes it; auto leaves it as in your shell."},
}
