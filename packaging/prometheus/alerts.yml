# Alert rules for a scrape job named `limiter`.
groups:
  - name: limiter
    rules:
      - alert: LimiterDown
        expr: up{job="limiter"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The daemon on {{ $labels.instance }} does not answer
          description: After a crash its limits hold but nobody new is banned. After a stop nothing is limited.

      - alert: LimiterDetached
        expr: limiter_interface_mode{mode="detached"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.interface }} on {{ $labels.instance }} is not limited"
          description: It is gone, or runs another XDP program. Run `limiter doctor`.

      - alert: LimiterInternalError
        expr: increase(limiter_packets_total{reason="internal_error"}[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} passes packets that it could not judge"
          description: This is a bug in limiter. Restart it, and report the output of `limiter config`.

      - alert: LimiterListFailed
        expr: limiter_lists_failed > 0
        labels: { severity: warning }
        annotations:
          summary: A list on {{ $labels.instance }} failed to load, and is out of date or left out
          description: "`limiter status` names the file and the line. Mend it, and run `limiter reload`."

      - alert: LimiterFeedStale
        expr: limiter_list_stale == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The list {{ $labels.list }} on {{ $labels.instance }} is not being refreshed
          description: Its last good copy is in force, if it has one. `limiter status` shows its age and the error.

      - alert: LimiterDroppingMuch
        expr: |
          sum by (instance) (rate(limiter_packets_total{verdict="dropped"}[2m])) > 100
          and
          sum by (instance) (rate(limiter_packets_total{verdict="dropped"}[2m]))
            / sum by (instance) (rate(limiter_packets_total[2m])) > 0.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops {{ $value | humanize }} packets a second, over a quarter of its traffic"
          description: A flood, or a limit that is too low. `limiter top` shows whom and why.

      - alert: LimiterTableFull
        expr: limiter_rule_overflowing == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: Rule {{ $labels.rule }} on {{ $labels.instance }} has more sources than its table can hold
          description: Flooders are still held, and the other sources share their limit. Raise `memory`, or limit by subnet.

      - alert: LimiterBansFull
        expr: increase(limiter_bans_refused_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has no room for more bans"
          description: The limits still hold. Shorten the bans, or ban by subnet.

      - alert: LimiterBreakerOpen
        expr: limiter_breaker_state{state="closed"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The breaker of {{ $labels.kind }} {{ $labels.name }} on {{ $labels.instance }} has not closed
          description: "`limiter events --recent 20` shows why it opened."

      - alert: LimiterUnderAttack
        expr: limiter_attacks_active > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is being flooded"
          description: "`limiter attacks` says by what, and how much of it is stopped."

      - alert: LimiterShedding
        expr: limiter_degrade_level > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is overloaded, and sheds services"
          description: "`limiter status` shows which, and why."

      - alert: LimiterFleetAdrift
        expr: limiter_fleet_connected == 0 or limiter_fleet_rules_refused == 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is cut off from its fleet, or refuses its rules"
          description: "It goes on limiting. `limiter fleet status` says why."
