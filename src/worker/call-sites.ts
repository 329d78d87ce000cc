/** One thread's limiters and subtask runners. They last for the entire run, across stage restarts. */

import { systemClock } from '../base/async/clock.ts';
import type { RpcEndpoint } from '../base/async/rpc-endpoint.ts';
import { PageEncoder } from '../page/page-encoder.ts';
import { serializeList } from '../page/serialized-list.ts';
import type { CallHost } from '../plan/limits.ts';
import type { PlanNode } from '../plan/node.ts';
import type { SubtaskRunner } from '../plan/subtask.ts';
import type { CoordinatorCalls, ExecutionPlan, RunSpec } from '../protocol/rpc.ts';
import { LocalLimiter } from '../scheduler/local-limiter.ts';
import type { HostCalls } from './host-calls.ts';

export interface CallSite {
  host: CallHost & { limiter: LocalLimiter };
  runner: SubtaskRunner | undefined;
}

export interface CallSiteOptions {
  spec: RunSpec;
  policies: ExecutionPlan['policies'];
  nodes: PlanNode[];
  worker: number;
  mainThread: RpcEndpoint<HostCalls>;
  coordinator: RpcEndpoint<CoordinatorCalls>;
}

/** Extra delay for the watchdog, so that a responsive executor, which identifies the call exactly, reports first. */
const WATCHDOG_DELAY_MS = 250;

export function openCallSites({
  spec,
  policies,
  nodes,
  worker,
  mainThread,
  coordinator,
}: CallSiteOptions): Map<number, CallSite> {
  const { settings, run } = spec;
  const gracePeriodMs = settings['worker.lease'] / 2;
  const sites = new Map<number, CallSite>();
  for (const [nodeId, node] of nodes.entries()) {
    const policy = policies[nodeId];
    if (!policy || node.kind !== 'operator') continue;
    const allowedMs = policy.timeoutMs + gracePeriodMs + WATCHDOG_DELAY_MS;
    const host: CallSite['host'] = {
      policy,
      worker,
      gracePeriodMs,
      limiter: new LocalLimiter(policy, { clock: systemClock }, (message) =>
        coordinator.send('updatePermits', nodeId, message),
      ),
      reportCallPhase: (callId, phase, description = '') =>
        mainThread.send('watchCall', { nodeId, callId, phase, description, allowedMs }),
      onUnresponsiveCall: (callId, description) =>
        coordinator.send('onUnresponsiveCall', { nodeId, callId, description, isConfirmed: true }),
    };
    const encoder = new PageEncoder();
    const runner = node.createRunner?.({
      host,
      keyPrefix: `${spec.firstRunId ?? run.id}-${nodeId}`,
      maxRecordBytes: settings['record.max-size'],
      sendReport: ({ outcomes, startedCount, updates }) =>
        coordinator.send('reportOutcomes', nodeId, serializeList(outcomes, encoder), startedCount, updates),
    });
    sites.set(nodeId, { host, runner });
  }
  return sites;
}
