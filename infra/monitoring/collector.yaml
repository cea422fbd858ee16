# An OpenTelemetry Collector between Paceline and a trace store, such as Jaeger or Tempo.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:4317
      http:
        endpoint: ${env:LISTEN_HOST:-127.0.0.1}:4318

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 512}
  batch: {}

exporters:
  otlp_grpc: # older Collectors call it otlp
    endpoint: ${env:TRACE_STORE} # such as jaeger:4317
    tls:
      # It would use TLS even for an http:// endpoint. Set this to false for a store that has it.
      insecure: ${env:TRACE_STORE_INSECURE:-true}

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp_grpc]
