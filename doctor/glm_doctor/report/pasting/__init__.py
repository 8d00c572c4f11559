"""What may be pasted in public.

No pattern knows every secret, so this goes the other way: `vocabulary` knows which words are public, and `sentences`
and `code` leave out all others.
"""
