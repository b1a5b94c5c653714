"""Language models from the Hugging Face hub or a folder. Only this package imports transformers.

transformers is optional and takes seconds to import, so files.py does that only when it is asked.
"""
