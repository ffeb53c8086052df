# docs/runbook.md answers each of these.
# increase() cannot see a counter that is first scraped above 0. So a rule for a rare event also counts a series that
# is above 0 and was not there before the window.
groups:
  - name: rankd
    rules:
      - alert: RankdDown
        expr: >-
          up{job="rankd"} == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} does not answer." }
      - alert: RankdFailing
        expr: >-
          sum(increase(rankd_requests_total{status="500"}[10m]) > 0 or (rankd_requests_total{status="500"} > 0
          unless last_over_time(rankd_requests_total{status="500"}[1d] offset 10m)))
        labels: { severity: page }
        annotations: { summary: "Requests fail with a 500." }
      - alert: RankdShedding
        expr: >-
          sum(rate(rankd_shed_total[5m])) / sum(rate(rankd_requests_total{route="/v1/rank"}[5m])) > 0.01
        for: 5m
        labels: { severity: page }
        annotations: { summary: "Over 1% of rankings are refused for overload." }
      - alert: RankdSlow
        expr: >-
          histogram_quantile(0.99, sum by (le) (rate(rankd_request_duration_seconds_bucket{route="/v1/rank"}[5m]))) >
          0.1
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "The p99 of rankings is over 100 ms." }
      - alert: RankdStoreAway
        expr: >-
          min by (store) (rankd_store_up{store!="store"}
          or (rankd_store_up{store="store"} unless ignoring (store) rankd_store_refuses_writes == 1)) == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "A worker cannot reach the {{ $labels.store }}." }
      - alert: RankdStoreRefusesWrites
        expr: >-
          max(rankd_store_refuses_writes) == 1
        for: 1m
        labels: { severity: page }
        annotations: { summary: "The store answers reads and refuses writes." }
      - alert: RankdStoreLacksData
        expr: >-
          max(rankd_store_lacks_data) == 1
        for: 5m
        labels: { severity: page }
        annotations: { summary: "The store lacks the data that the model learned from." }
      - alert: RankdDegraded
        expr: >-
          sum by (lacks) (rate(rankd_degraded_total{lacks!="data"}[5m])) / on () group_left
          sum(rate(rankd_requests_total{route="/v1/rank"}[5m])) > 0.01
        for: 5m
        labels: { severity: page }
        annotations: { summary: "Over 1% of rankings are made without the {{ $labels.lacks }}." }
      - alert: RankdStoreEmptied
        expr: >-
          sum(increase(rankd_store_emptied_total[30m]) > 0 or (rankd_store_emptied_total > 0
          unless last_over_time(rankd_store_emptied_total[1d] offset 30m)))
        labels: { severity: page }
        annotations: { summary: "The store has come back empty." }
      - alert: RankdBundleRejected
        expr: >-
          sum by (model) (increase(rankd_model_loads_total{outcome="rejected"}[30m]) > 0
          or (rankd_model_loads_total{outcome="rejected"} > 0
          unless last_over_time(rankd_model_loads_total{outcome="rejected"}[1d] offset 30m)))
        labels: { severity: ticket }
        annotations: { summary: "A version of {{ $labels.model }} was rejected." }
      - alert: RankdModelOld
        expr: >-
          time() - min by (model) (rankd_model_created_timestamp_seconds) > 4 * 3600
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.model }} is over four hours old." }
      - alert: RankdTrainingStuck
        expr: >-
          max by (model, outcome) (rankd_training_last_outcome{outcome=~"failed|rejected|set_aside"}) == 1
        for: 2h
        labels: { severity: ticket }
        annotations: { summary: "For two hours, the periods of {{ $labels.model }} have ended as {{ $labels.outcome }}." }
      - alert: RankdJournalFilling
        expr: >-
          max(rankd_journal_fill_ratio) > 0.6
        for: 5m
        labels: { severity: page }
        annotations: { summary: "The journal or Redis's memory is filling up." }
      - alert: RankdJournalGap
        # Every replica reports the trainer's count, so a new replica's series is no new gap.
        expr: >-
          max(rankd_journal_gaps_total) > (max(last_over_time(rankd_journal_gaps_total[1d] offset 2h)) or vector(0))
          or max(increase(rankd_journal_gaps_total[2h])) > 0
        labels: { severity: ticket }
        annotations: { summary: "The journal has dropped entries." }
      - alert: RankdUnknownValues
        expr: >-
          sum by (model, field) (rate(rankd_unknown_values_total[15m])) / sum by (model, field)
          (rate(rankd_values_total[15m])) > 0.3 + sum by (model, field) (rate(rankd_unknown_values_total[6h] offset
          15m)) / sum by (model, field) (rate(rankd_values_total[6h] offset 15m))
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.model }} suddenly does not know the values of {{ $labels.field }}." }
      - alert: RankdMiscalibrated
        expr: >-
          exp(abs(ln(max by (model) (rankd_calibration)))) > 1.3
        for: 3h
        labels: { severity: ticket }
        annotations: { summary: "The scores of {{ $labels.model }} are off by over 30%." }
