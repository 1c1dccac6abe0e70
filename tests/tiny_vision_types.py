"""What each image-text type needs, beyond `tiny_config`, for its model, processor and tokenizer to agree.

| Key | Holds |
|---|---|
| model | Keywords for the config |
| text, vision | Changes to the configs of its two halves |
| parts | Changes to other configs within it, by their paths |
| classes | The image processor and the processor, if transformers lists none for the type |
| images, processor | Keywords for those two |
| defaults | What transformers must be asked for in each call of the processor |
| tokens | More tokens, or other spellings, by their names |
| ids | Fields of the config that get the ids of these tokens |
| spelled | What the template writes for a picture |
| keeps_names | Its weights are saved under their modules' names, since transformers cannot reload the older ones |
| no_reference | Why transformers cannot be run with our tokenizer. Any refusal then settles the type |
"""

_QWEN = {"images": {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}}}
_QWEN3 = {"patch_size": 4, "num_position_embeddings": 64}
_GEMMA4 = {"images": {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}}
_GEMMA4_VISION = {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 128, "num_key_value_heads": 4}
_GEMMA3 = {
    "model": {"mm_tokens_per_image": 9},
    "text": {"sliding_window": 12},
    "vision": {"patch_size": 4, "image_size": 24},
    "images": {"size": {"height": 24, "width": 24}},
    "processor": {"image_seq_length": 9},
}
_SMOLVLM = {
    "vision": {"patch_size": 4, "image_size": 16},
    "images": {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}},
    "processor": {"image_seq_len": 4},
}

# The tests use these, whose pictures make few tokens.
CASES = {
    "qwen3_5": {**_QWEN, "vision": _QWEN3},
    "qwen3_vl": {**_QWEN, "vision": {**_QWEN3, "deepstack_visual_indexes": [0, 2]}},
    "qwen2_5_vl": {**_QWEN, "vision": {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}},
    "mistral3": {
        "vision": {"patch_size": 4, "image_size": 32},
        "images": {"patch_size": 4, "size": {"longest_edge": 32}},
        "processor": {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"},
    },
    "gemma3": _GEMMA3,
    "gemma4": {**_GEMMA4, "vision": _GEMMA4_VISION},
    "gemma4 with blocks": {
        **_GEMMA4,
        "vision": _GEMMA4_VISION,
        "text": {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
    },
    "idefics3": _SMOLVLM,
}

_WINDOWS = {"vision": {"window_size": 56, "fullatt_block_indexes": [1]}}
_ONE_FRAME = {"images": {"temporal_patch_size": 1}}
_TILES_OF_336 = {"vision": {"image_size": 336, "patch_size": 42}}
_OMNI = {
    "spelled": "<vision_start><image><vision_end>",
    "tokens": {"vision_bos": "<vision_start>", "vision_eos": "<vision_end>"},
    "ids": {"vision_start_token_id": "<vision_start>", "audio_start_token_id": "<boa>"},
}
_INTERNVL = {
    "vision": {"image_size": (56, 56)},
    "images": {"size": {"height": 56, "width": 56}, "max_patches": 2},
    "processor": {"image_seq_length": 4},
    "tokens": {"context_image": "<image>"},
}
_SAM = {"image_size": 128, "mlp_dim": 96, "global_attn_indexes": [1], "output_channels": 16}
_MINICPM = {
    "model": {"insert_layer_id": 1},
    "vision": {"insert_layer_id": 1, "patch_size": 14},
    "images": {"scale_resolution": 112},
    "ids": {"image_token_id": "<image>", "video_token_id": "<video>"},
}
_MOLMO = {"ids": {"image_patch_id": "<im_patch>"}, "images": {"max_crops": 1}}
_OVIS_INDICATORS = ["<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"]
_IMAGE_ID = 105  # It is the first after the letters.
_CODES = {f"IMGIMG{letter}Z": 200 + code for code, letter in enumerate("ABCDEFGH")}

# The sweep's other types start from their default processors, with the sizes of their towers.
SWEPT = {
    "aria": {"vision": {"image_size": 980, "patch_size": 28}, "processor": {"size_conversion": {"980": 128}}},
    "aya_vision": {
        "vision": {"image_size": 56, "patch_size": 14},
        "images": {"max_patches": 2},
        "processor": {"img_size": 56, "patch_size": 28},
    },
    "chameleon": {
        "model": {"vocabulary_map": {"<image>": _IMAGE_ID} | _CODES},
        "parts": {"vq_config": {"num_embeddings": 8}},
        "images": {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}},
        "processor": {"image_seq_length": 4},
    },
    "cohere2_vision": {"model": {"alignment_intermediate_size": 128}, "vision": {"image_size": 512}},
    "cohere_compass": {"tokens": {"image": "<|IMAGE_PAD|>"}},
    "cosmos3_edge": {"defaults": {"return_mm_token_type_ids": True}},
    "cosmos3_omni": {"classes": ("Qwen2VLImageProcessor", "Qwen3VLProcessor")},
    "deepseek_ocr2": {"parts": {"vision_config.sam_config": {"downsample_channels": [32, 64]}}},
    "deepseek_vl": {"processor": {"num_image_tokens": 196}},
    "deepseek_vl_hybrid": {"processor": {"num_image_tokens": 196}},
    "dots3_note": _ONE_FRAME,
    "emu3": {
        "model": {"vocabulary_map": {"<image>": _IMAGE_ID, "<|extra_200|>": 2, "<|visual token 000063|>": 200}},
        "parts": {"vq_config": {"codebook_size": 64, "hidden_size": 256}},
        "images": {"min_pixels": 16 * 16, "max_pixels": 32 * 32},
    },
    "exaone4_5": _WINDOWS,
    "fast_vlm": {
        "classes": ("CLIPImageProcessor", "LlavaProcessor"),
        "vision": {"architecture": "test_resnet", "hidden_size": 96, "model_args": None},
        "processor": {"patch_size": 32},
    },
    "fuyu": {
        "tokens": {"image": "|SPEAKER|", "newline": "|NEWLINE|"},
        "no_reference": "Its processor adds a marker of its own, and expects SentencePiece's leading space.",
    },
    "gemma3n": {
        "model": {"vision_soft_tokens_per_image": 4},
        "text": {"vocab_size_per_layer_input": _IMAGE_ID},
        "vision": {"architecture": "test_resnet", "hidden_size": 96, "vocab_offset": _IMAGE_ID},
        "parts": {"audio_config": {"vocab_offset": 200}},
        "images": {"size": {"height": 64, "width": 64}},
        "processor": {"image_seq_length": 4},
    },
    "gemma4_unified": {"text": {"sliding_window": 300}},  # As in the real model, a picture fits the window.
    "glm_ocr": {"classes": ("Glm46VImageProcessor", "Glm46VProcessor")},
    "glmga": {"classes": ("GlmgaImageProcessor", "Glm46VProcessor")},
    "granite4_vision": {
        **_TILES_OF_336,
        "model": {"downsample_rate": "1/2"},
        "processor": {"downsample_rate": "1/2"},
    },
    "hunyuan_vl": {"spelled": "<image_start><image><image_end>", "images": {"min_pixels": 4096, "max_pixels": 16384}},
    "hyperclovax_vision_v2": _WINDOWS,
    "inkling_mm_model": {"images": {"size": {"height": 4, "width": 4}}},
    "internvl": _INTERNVL,
    "kimi_k25": {"model": {"projection_hidden_size": 64}},
    "kosmos-2.5": {"classes": ("Kosmos2_5ImageProcessor", "Kosmos2_5Processor"), "images": {"max_patches": 16}},
    "llama4": {
        "vision": {"intermediate_size": 256}
        | dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 64)
    },
    "llava_next": _TILES_OF_336,
    "llava_next_video": _TILES_OF_336,
    "llava_onevision": {"vision": {"image_size": 384, "patch_size": 64}, "processor": {"num_image_tokens": 36}},
    "llava_onevision1_5": _ONE_FRAME,
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "mistral4": {
        "classes": ("CLIPImageProcessor", "LlavaProcessor"),
        "processor": {"patch_size": 112},
    },  # It has no tower.
    "mllama": {"vision": {"intermediate_layers_indices": [0, 1], "vision_output_dim": 192, "patch_size": 112}},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO | {"ids": {"image_patch_id": "<image_patch>", "image_low_res_id": "<image_low_res>"}},
    "muse_glimmer": {"model": {"out_hidden_size": 256}},
    "muse_spark": {"model": {"out_hidden_size": 256}},
    "ovis2": {
        "vision": {"image_size": 28, "vocab_size": 64},
        "processor": {"image_seq_length": 4},
        "ids": {"image_token_id": "<IMG_ATOM>", "visual_indicator_token_ids": _OVIS_INDICATORS},
    },
    "ovis2_5": {"vision": {"window_size": 64, "image_size": 64}},
    "paligemma": {
        "model": {"projection_dim": 64},
        "vision": {"image_size": 28, "patch_size": 14},
        "images": {"image_seq_length": 4},
    },
    "perception_lm": {
        "vision": {"architecture": "test_vit", "model_args": {"embed_dim": 64, "img_size": 32}},
        "images": {"tile_size": 32, "max_num_tiles": 2},
        "processor": {"patch_size": 16, "pooling_ratio": 1},
    },
    "qianfan_ocr": _INTERNVL,
    "qwen2_5_omni_thinker": _OMNI | _WINDOWS,
    "qwen3_omni_moe_thinker": _OMNI,
    "shieldgemma2": _GEMMA3 | {"classes": ("Gemma3ImageProcessor", "Gemma3Processor"), "keeps_names": True},
    "smolvlm": _SMOLVLM,
    "step3p7": {"images": {"patch_size": 504}, "tokens": {"image": "<im_patch>"}},
    "vipllava": {
        "model": {"vision_feature_layer": [-2, 1]},
        "processor": {"vision_feature_select_strategy": "default"},
    },
}
