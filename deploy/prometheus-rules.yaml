# Alert rules for Prometheus. They expect the gateways to be scraped as the job `tidegate`.
# Every replica reports the fleet's pools, budgets and stops, so those are aggregated with `max`.
groups:
  - name: tidegate
    rules:
      - alert: TidegateDown
        expr: up{job="tidegate"} == 0 or absent(up{job="tidegate"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "A gateway cannot be scraped {{ $labels.instance }}"

      - alert: TidegateStoreDown
        expr: tidegate_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store, and keeps to its share of each limit"

      - alert: TidegateCallsFailing
        expr: |
          sum by (outcome) (rate(tidegate_calls_total{outcome!~"answered|abandoned"}[5m]))
            / ignoring (outcome) group_left sum(rate(tidegate_calls_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail as {{ $labels.outcome }}"

      # A budget refuses a call that would pass it, so it can be refusing calls at less than 100%.
      # A series appears with its first refusals, and `increase` does not see those.
      - alert: TidegateBudgetRefusingCalls
        expr: |
          sum(increase(tidegate_calls_total{outcome="budget"}[5m])) > 0
            or sum(tidegate_calls_total{outcome="budget"} unless tidegate_calls_total{outcome="budget"} offset 5m)
        labels: { severity: critical }
        annotations:
          summary: "A budget is refusing calls. `tidegate status` names it"

      - alert: TidegateBudgetLow
        expr: max by (scope, name, period) (tidegate_budget_used_ratio) > 0.9
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.scope }} budget {{ $labels.name }} is {{ $value | humanizePercentage }} spent"

      - alert: TidegateDailyLimitLow
        expr: max by (pool, resource) (tidegate_limit_used_ratio{period="day"}) > 0.9
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pool }} has used {{ $value | humanizePercentage }} of its daily {{ $labels.resource }}"

      - alert: TidegateProviderDown
        expr: max by (pool) (tidegate_breaker_open) == 1 or max by (pool) (tidegate_pool_stalled) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.pool }} keeps failing, or answers no calls"

      - alert: TidegateCallsQueueing
        expr: max by (pool) (tidegate_pool_waiting) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Calls have been queueing for {{ $labels.pool }} for 15 minutes"

      - alert: TidegateCallerStopped
        expr: max(tidegate_stopped) > 0
        labels: { severity: warning }
        annotations:
          summary: "Guards have stopped {{ $value }} agents or tasks"
