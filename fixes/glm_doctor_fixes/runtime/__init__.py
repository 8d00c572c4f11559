"""The code that repairs wire into a model. `wiring.py` joins the modules into two files in the model's folder.

These modules run where glm-doctor is not installed, on every supported stack. So they import only the standard
library, torch, transformers, one another and `glm_doctor_quant`, always as `from module import name` on a line's
start, and they ask what a library does, never which version it is. Joined modules share a namespace, so no two may
give one name different meanings.
"""
