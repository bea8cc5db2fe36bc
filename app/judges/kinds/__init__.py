"""Each kind of judge as an evalr `Evaluator`. `llm` and `decision` are slow to import."""
