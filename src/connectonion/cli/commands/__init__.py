"""The verbs of `co`, by topic. A verb is two functions: `VERB_parser()` and `run_VERB(argv)`."""
