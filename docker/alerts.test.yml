# For `promtool test rules`. In each, all is well for five hours, and then the fault begins.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="rankd",instance="a"}', values: 1x300 0x240 }
    alert_rule_test:
      - { alertname: RankdDown, eval_time: 299m }
      - alertname: RankdDown
        eval_time: 325m
        exp_alerts:
          - exp_labels: { job: rankd, instance: a, severity: page }
            exp_annotations: { summary: "a does not answer." }
  - interval: 1m
    input_series:
      - { series: 'rankd_requests_total{status="500"}', values: 0x300 1+1x240 }
    alert_rule_test:
      - { alertname: RankdFailing, eval_time: 299m }
      - alertname: RankdFailing
        eval_time: 325m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: "Requests fail with a 500." }
  - interval: 1m
    input_series:
      - { series: 'rankd_requests_total{route="/v1/rank",status="200"}', values: 0+1000x540 }
      - { series: 'rankd_shed_total', values: 0+1x300 350+50x240 }
    alert_rule_test:
      - { alertname: RankdShedding, eval_time: 299m }
      - alertname: RankdShedding
        eval_time: 325m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: "Over 1% of rankings are refused for overload." }
  - interval: 1m
    input_series:
      - { series: 'rankd_request_duration_seconds_bucket{route="/v1/rank",le="0.1"}', values: 0+100x300 30090+90x240 }
      - { series: 'rankd_request_duration_seconds_bucket{route="/v1/rank",le="1"}', values: 0+100x541 }
      - { series: 'rankd_request_duration_seconds_bucket{route="/v1/rank",le="+Inf"}', values: 0+100x541 }
    alert_rule_test:
      - { alertname: RankdSlow, eval_time: 299m }
      - alertname: RankdSlow
        eval_time: 325m
        exp_alerts:
          - exp_labels: { severity: ticket }
            exp_annotations: { summary: "The p99 of rankings is over 100 ms." }
  - interval: 1m
    input_series:
      - { series: 'rankd_store_up{store="store"}', values: 1x300 0x240 }
    alert_rule_test:
      - { alertname: RankdStoreAway, eval_time: 299m }
      - alertname: RankdStoreAway
        eval_time: 325m
        exp_alerts:
          - exp_labels: { store: store, severity: page }
            exp_annotations: { summary: "A worker cannot reach the store." }
  - interval: 1m
    input_series:
      - { series: 'rankd_requests_total{route="/v1/rank",status="200"}', values: 0+1000x540 }
      - { series: 'rankd_degraded_total{lacks="store"}', values: 0+1x300 350+50x240 }
    alert_rule_test:
      - { alertname: RankdDegraded, eval_time: 299m }
      - alertname: RankdDegraded
        eval_time: 325m
        exp_alerts:
          - exp_labels: { lacks: store, severity: page }
            exp_annotations: { summary: "Over 1% of rankings are made without the store." }
  - interval: 1m
    input_series:
      - { series: 'rankd_store_emptied_total', values: 0x300 2x240 }
    alert_rule_test:
      - { alertname: RankdStoreEmptied, eval_time: 299m }
      - alertname: RankdStoreEmptied
        eval_time: 325m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: "The store has come back empty." }
  - interval: 1m
    input_series:
      - { series: 'rankd_model_loads_total{model="main",outcome="rejected"}', values: 0x300 2x240 }
    alert_rule_test:
      - { alertname: RankdBundleRejected, eval_time: 299m }
      - alertname: RankdBundleRejected
        eval_time: 325m
        exp_alerts:
          - exp_labels: { model: main, severity: ticket }
            exp_annotations: { summary: "A version of main was rejected." }
  - interval: 1m
    input_series:
      - { series: 'rankd_model_created_timestamp_seconds{model="main"}', values: 0+60x300 18000x300 }
    alert_rule_test:
      - { alertname: RankdModelOld, eval_time: 299m }
      - alertname: RankdModelOld
        eval_time: 560m
        exp_alerts:
          - exp_labels: { model: main, severity: ticket }
            exp_annotations: { summary: "main is over four hours old." }
  - interval: 1m
    input_series:
      - { series: 'rankd_training_last_outcome{model="main",outcome="failed"}', values: 0x200 1x60 0x40 1x240 }
    alert_rule_test:
      - { alertname: RankdTrainingStuck, eval_time: 299m }
      - alertname: RankdTrainingStuck
        eval_time: 440m
        exp_alerts:
          - exp_labels: { model: main, outcome: failed, severity: ticket }
            exp_annotations: { summary: "For two hours, the periods of main have ended as failed." }
  - interval: 1m
    input_series:
      - { series: 'rankd_journal_fill_ratio', values: 0.25x300 0.7x240 }
    alert_rule_test:
      - { alertname: RankdJournalFilling, eval_time: 299m }
      - alertname: RankdJournalFilling
        eval_time: 325m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: "The journal or Redis's memory is filling up." }
  - interval: 1m
    input_series:
      - { series: 'rankd_journal_gaps_total', values: 0x300 1x240 }
    alert_rule_test:
      - { alertname: RankdJournalGap, eval_time: 299m }
      - alertname: RankdJournalGap
        eval_time: 325m
        exp_alerts:
          - exp_labels: { severity: ticket }
            exp_annotations: { summary: "The journal has dropped entries." }
  - interval: 1m
    input_series:
      - { series: 'rankd_values_total{model="main",field="city"}', values: 0+100x540 }
      - { series: 'rankd_unknown_values_total{model="main",field="city"}', values: 0+40x300 12100+100x240 }
    alert_rule_test:
      - { alertname: RankdUnknownValues, eval_time: 299m }
      - alertname: RankdUnknownValues
        eval_time: 325m
        exp_alerts:
          - exp_labels: { model: main, field: city, severity: ticket }
            exp_annotations: { summary: "main suddenly does not know the values of city." }
  - interval: 1m
    input_series:
      - { series: 'rankd_calibration{model="main"}', values: 1.1x300 0.6x240 }
    alert_rule_test:
      - { alertname: RankdMiscalibrated, eval_time: 299m }
      - alertname: RankdMiscalibrated
        eval_time: 500m
        exp_alerts:
          - exp_labels: { model: main, severity: ticket }
            exp_annotations: { summary: "The scores of main are off by over 30%." }
  - interval: 1m
    input_series:
      - { series: 'rankd_store_up{store="store",instance="a"}', values: 1x300 0x240 }
      - { series: 'rankd_store_refuses_writes{instance="a"}', values: 0x300 1x240 }
    alert_rule_test:
      - { alertname: RankdStoreRefusesWrites, eval_time: 299m }
      - alertname: RankdStoreRefusesWrites
        eval_time: 325m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: "The store answers reads and refuses writes." }
      - { alertname: RankdStoreAway, eval_time: 325m }
  - interval: 1m
    input_series:
      - { series: 'rankd_store_lacks_data', values: 0x300 1x240 }
    alert_rule_test:
      - { alertname: RankdStoreLacksData, eval_time: 299m }
      - alertname: RankdStoreLacksData
        eval_time: 325m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: "The store lacks the data that the model learned from." }
  # One event is enough, also where its series is first scraped at 1, and the alert ends by itself.
  - interval: 1m
    input_series:
      - { series: 'rankd_requests_total{status="500"}', values: _x300 1x240 }
    alert_rule_test:
      - { alertname: RankdFailing, eval_time: 299m }
      - alertname: RankdFailing
        eval_time: 302m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: "Requests fail with a 500." }
      - { alertname: RankdFailing, eval_time: 320m }
  - interval: 1m
    input_series:
      - { series: 'rankd_requests_total{status="500"}', values: 0x300 1x240 }
    alert_rule_test:
      - { alertname: RankdFailing, eval_time: 299m }
      - alertname: RankdFailing
        eval_time: 302m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: "Requests fail with a 500." }
      - { alertname: RankdFailing, eval_time: 320m }
  - interval: 1m
    input_series:
      - { series: 'rankd_store_emptied_total', values: _x300 1x240 }
    alert_rule_test:
      - { alertname: RankdStoreEmptied, eval_time: 299m }
      - alertname: RankdStoreEmptied
        eval_time: 302m
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: "The store has come back empty." }
      - { alertname: RankdStoreEmptied, eval_time: 340m }
  - interval: 1m
    input_series:
      - { series: 'rankd_model_loads_total{model="main",outcome="rejected"}', values: _x300 1x240 }
    alert_rule_test:
      - { alertname: RankdBundleRejected, eval_time: 299m }
      - alertname: RankdBundleRejected
        eval_time: 302m
        exp_alerts:
          - exp_labels: { model: main, severity: ticket }
            exp_annotations: { summary: "A version of main was rejected." }
      - { alertname: RankdBundleRejected, eval_time: 340m }
  - interval: 1m
    input_series:
      - { series: 'rankd_journal_gaps_total{instance="a"}', values: _x300 1x240 }
      - { series: 'rankd_journal_gaps_total{instance="new"}', values: _x450 1x90 }
    alert_rule_test:
      - { alertname: RankdJournalGap, eval_time: 299m }
      - alertname: RankdJournalGap
        eval_time: 302m
        exp_alerts:
          - exp_labels: { severity: ticket }
            exp_annotations: { summary: "The journal has dropped entries." }
      - { alertname: RankdJournalGap, eval_time: 460m }
