"""What a model is made of.

`families.py` lists the families that can be trained; start there. `shape.py` reads a `config.json`
into a `ModelShape`, and `blocks/` turns that into a spec for each layer. `parameters.py` and
`tensor_sizes.py` add the specs up for a whole model. `weight_files.py` and `torch_dist.py` read
stored weights. `fp8.py` describes FP8 weights. None of these imports torch, so the plan can use
them. `lora/` handles PEFT's adapters, and `miniature/` makes the tiny models of rehearsals.
"""
