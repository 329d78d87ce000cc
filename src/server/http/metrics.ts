/** Prometheus metrics. Label cardinality is bounded. */

import { Counter, collectDefaultMetrics, Gauge, Histogram, Registry } from 'prom-client';
import { FINISHED_STATES } from '../../client/api-types.ts';
import type { Progress } from '../../coordinator/metrics/run-metrics.ts';
import type { Service } from '../service.ts';
import type { App } from './app.ts';
import { createTextResponseSchema } from './schemas.ts';

function registerServiceMetrics(registry: Registry, service: Service): void {
  const registers = [registry];
  const countWorkers = (state: string) =>
    service.role === 'leader'
      ? service.agentRegistry.listWorkers().filter((worker) => worker.state === state).length
      : 0;
  const gauges: [name: string, help: string, getValue: () => number][] = [
    ['leader', '1 while this server is the leader.', () => Number(service.role === 'leader')],
    ['jobs', 'Deployed jobs.', () => service.counts.jobs],
    ['runs_running', 'Running runs.', () => service.counts.running],
    ['runs_queued', 'Queued runs.', () => service.counts.queued],
    ['workers_ready', 'Workers that accept tasks.', () => countWorkers('ready')],
    ['workers_draining', 'Workers that are draining.', () => countWorkers('draining')],
  ];
  for (const [name, help, getValue] of gauges) {
    const gauge: Gauge = new Gauge({ name: `millrace_${name}`, help, registers, collect: () => gauge.set(getValue()) });
  }

  const createCounter = (name: string, help: string, labelNames: string[] = []) =>
    new Counter({ name: `millrace_${name}_total`, help, labelNames, registers });
  const finishedRunCounter = createCounter('runs_finished', 'Runs that have ended.', ['state']);
  const rejectCounter = createCounter('rejects', 'Records that finished runs rejected.');
  const spilledBytesCounter = createCounter('spilled_bytes', 'Bytes that finished runs spilled to disk.');
  const exchangeBytesCounter = createCounter('exchange_bytes', 'Bytes that finished runs sent between workers.');
  const durationHistogram = new Histogram({
    name: 'millrace_run_duration_seconds',
    help: 'Duration of finished runs.',
    buckets: [0.1, 1, 10, 60, 300, 1800, 7200],
    registers,
  });
  for (const state of FINISHED_STATES) finishedRunCounter.inc({ state }, 0);
  service.events.subscribe((event) => {
    if (event.type !== 'run' || event.run.finishedAt === null) return;
    finishedRunCounter.inc({ state: event.run.state });
    if (!event.summary) return;
    durationHistogram.observe(event.summary.durationMs / 1000);
    rejectCounter.inc(event.summary.rejects);
    spilledBytesCounter.inc(event.summary.spilledBytes);
    exchangeBytesCounter.inc(event.summary.exchange.wireBytes);
  });
}

/** Registers per-job gauges. A series exists only while its streaming run is active, which bounds cardinality. */
function registerStreamMetrics(registry: Registry, service: Service): void {
  const streamingRuns = new Map<string, { job: string; progress: Progress }>();
  service.events.subscribe((event) => {
    if (event.type === 'progress' && event.progress.state === 'running') streamingRuns.set(event.id, event);
    else if (event.type === 'progress') streamingRuns.delete(event.id);
  });
  const aggregateDefined = (values: (number | undefined)[], aggregateValues: (...values: number[]) => number) => {
    const definedValues = values.filter((value) => value !== undefined);
    return definedValues.length > 0 ? aggregateValues(...definedValues) : undefined;
  };
  const sumValues = (...values: number[]) => values.reduce((total, value) => total + value);
  const toSeconds = (ms: number | undefined) => ms && ms / 1000;
  const gauges: [name: string, help: string, getValue: (progress: Progress) => number | undefined][] = [
    [
      'lag_records',
      'Records that the sources of the job have not read.',
      ({ stages }) =>
        aggregateDefined(
          stages.map(({ lag }) => lag?.records),
          sumValues,
        ),
    ],
    [
      'lag_bytes',
      'Bytes that the sources of the job have not read.',
      ({ stages }) =>
        aggregateDefined(
          stages.map(({ lag }) => lag?.bytes),
          sumValues,
        ),
    ],
    [
      'watermark_seconds',
      'The lowest watermark across the stages of the job.',
      ({ stages }) =>
        toSeconds(
          aggregateDefined(
            stages.map(({ watermark }) => watermark),
            Math.min,
          ),
        ),
    ],
    [
      'checkpoint_time_seconds',
      'Unix time of the latest checkpoint.',
      ({ checkpoint }) => checkpoint && Date.parse(checkpoint.at) / 1000,
    ],
    [
      'checkpoint_duration_seconds',
      'Duration of the latest checkpoint.',
      ({ checkpoint }) => toSeconds(checkpoint?.durationMs),
    ],
    ['checkpoint_bytes', 'State size of the latest checkpoint.', ({ checkpoint }) => checkpoint?.bytes],
  ];
  for (const [name, help, getValue] of gauges) {
    const collectGauge = () => {
      gauge.reset();
      for (const { job, progress } of streamingRuns.values()) {
        const value = getValue(progress);
        if (value !== undefined) gauge.set({ job_name: job }, value);
      }
    };
    const gauge: Gauge = new Gauge({
      name: `millrace_stream_${name}`,
      help,
      // Prometheus sets `job` and `instance` on each target, and would rename this label to `exported_job`.
      labelNames: ['job_name'],
      registers: [registry],
      collect: collectGauge,
    });
  }
}

export function addMetricsRoute(app: App, service: Service): void {
  const registry = new Registry();
  collectDefaultMetrics({ register: registry, eventLoopMonitoringPrecision: 100 });
  registerServiceMetrics(registry, service);
  registerStreamMetrics(registry, service);
  const requestHistogram = new Histogram({
    name: 'millrace_http_request_duration_seconds',
    help: 'Request duration, to the end of the response.',
    labelNames: ['route', 'status'],
    buckets: [0.005, 0.02, 0.1, 1, 10],
    registers: [registry],
  });
  app.addHook('onResponse', async ({ method, routeOptions: { url } }, { statusCode, elapsedTime }) => {
    requestHistogram.observe({ route: url ? `${method} ${url}` : 'unknown', status: statusCode }, elapsedTime / 1000);
  });
  app.get(
    '/metrics',
    {
      schema: {
        summary: 'Metrics for Prometheus',
        response: { 200: createTextResponseSchema("Prometheus's format.", 'text/plain') },
      },
    },
    async (_, reply) => reply.type(registry.contentType).send(await registry.metrics()),
  );
}
