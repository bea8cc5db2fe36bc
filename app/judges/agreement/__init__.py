"""The agreement between a judge's verdicts and people's labels, with confidence intervals."""
