"""SheaFormer: a sheaf adapter beside a frozen causal LM, over LLM-written relations."""
