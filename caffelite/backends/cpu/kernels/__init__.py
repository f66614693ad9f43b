"""Machine code, written in the language of `dsl`, each file with the planning that prepares its calls."""
