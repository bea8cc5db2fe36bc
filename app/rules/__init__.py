"""Rules, which run judges on turns and threads as they end.

`queue` inserts a row of `rule_outcomes` for each turn that a rule selects. A worker's `dispatcher`
takes one of the `leases` on that row, `selection` applies the rule's sample and filter, and
`evaluations` calls the judges and stores their verdicts and the outcome.
"""
