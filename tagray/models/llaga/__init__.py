"""LLaGA: a node's neighbourhood as tokens in the prompt of a frozen causal LM."""
