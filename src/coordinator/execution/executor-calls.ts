/** Handlers for RPC calls from an executor to the coordinator. Calls from an attempt that has ended are ignored. */

import { unpackError } from '../../base/errors/errors.ts';
import { shortenPath } from '../../base/errors/source-location.ts';
import { isS3 } from '../../files/file-systems.ts';
import { deserializeList } from '../../page/serialized-list.ts';
import type { Slot } from '../../plan/graph.ts';
import type { RejectWriter } from '../commit/reject-writer.ts';
import type { RunState } from '../run/run-state.ts';
import type { CoordinatorCallHandlers } from '../workers/worker-handle.ts';
import type { AsyncCallCoordinator } from './async-call-coordinator.ts';
import type { RegionAttempt } from './region-attempt.ts';
import type { RegionScheduler } from './region-scheduler.ts';

type GetAttemptComponents = () => { callCoordinator?: AsyncCallCoordinator; regionScheduler?: RegionScheduler };

function formatFirstRejectNotice(
  { request: { serverRun }, rejects: { path } }: RunState,
  { descriptor }: RegionAttempt,
): string {
  const location = serverRun ? `"millrace rejects ${serverRun.run.id}"` : isS3(path) ? path : shortenPath(path);
  return `A record was rejected. See ${location}${descriptor.checkpoints ? ', which is updated at each checkpoint' : ''}.`;
}

export function createExecutorCallHandlers(
  slot: Slot,
  state: RunState,
  getComponents: GetAttemptComponents,
): CoordinatorCallHandlers {
  const { request, metrics, input, ingestStreams } = state;
  const findAttempt = (executionId: string) => getComponents().regionScheduler?.findAttempt(executionId);
  /** Runs `operation` if the attempt is active. An error aborts the attempt instead of failing the RPC call. */
  const runInAttempt = async (executionId: string, operation: (attempt: RegionAttempt) => unknown) => {
    const attempt = findAttempt(executionId);
    try {
      if (attempt) await operation(attempt);
    } catch (error) {
      attempt?.abort(error);
    }
  };
  const writeRejects = (executionId: string, interval: number, write: (writer: RejectWriter) => void) =>
    runInAttempt(executionId, (attempt) => {
      const writer = attempt.getRejectWriter(interval);
      const previousCount = writer.rejectCount;
      write(writer);
      if (metrics.addRejects(writer.rejectCount - previousCount))
        request.onNotice?.(formatFirstRejectNotice(state, attempt));
    });
  /** A server run's pending result writes. `onTaskFinished` waits for them: finished tasks never resend results. */
  const pendingDeliveries = new Set<Promise<void>>();
  return {
    claimSplit: (executionId, { stage }) => findAttempt(executionId)?.scheduler.claimSplit(stage),
    shareValue: (executionId, task, nodeId, value, isUrgent) =>
      findAttempt(executionId)?.handleEvent({ type: 'offered', task, nodeId, value, isUrgent }),
    getSharedValues: (executionId, nodeId) => findAttempt(executionId)?.getSharedValues(nodeId).promise ?? [],
    deliverResults: async (executionId, chunk, interval) => {
      const delivery = runInAttempt(executionId, (attempt) => attempt.deliverResults(chunk, interval));
      if (request.serverRun) pendingDeliveries.add(delivery);
      await delivery;
      pendingDeliveries.delete(delivery);
    },
    rejectRecord: (executionId, line, interval) =>
      writeRejects(executionId, interval, (writer) => writer.addReject(line)),
    rejectLines: (executionId, stage, { lines, maxRejects }, interval) =>
      writeRejects(executionId, interval, (writer) => writer.addLines(stage, lines, maxRejects)),
    readInput: (executionId, isFirst) => findAttempt(executionId) && input.read(isFirst),
    readIngest: (executionId, name, position) => findAttempt(executionId) && ingestStreams.read(name, position),
    getIngestEndPosition: (executionId, name) => findAttempt(executionId) && ingestStreams.getLog(name).endPosition,
    trimIngest: (executionId, name, position) =>
      findAttempt(executionId) && ingestStreams.getLog(name).trimRecords(position),
    reportStats: (executionId, reports) => findAttempt(executionId) && metrics.applyTaskReports(reports),
    reportSnapshot: (executionId, task, barrier, snapshot) =>
      findAttempt(executionId)?.handleEvent({ type: 'snapshot', task, barrier, snapshot }),
    onTaskFinished: (executionId, taskReport, commitMessages, snapshot) => {
      const reportTaskFinished = () => {
        if (findAttempt(executionId)) metrics.applyTaskReports([taskReport]);
        findAttempt(executionId)?.handleEvent({ type: 'finished', task: taskReport, commitMessages, snapshot });
      };
      if (pendingDeliveries.size === 0) reportTaskFinished();
      else void runInAttempt(executionId, () => Promise.all(pendingDeliveries).then(reportTaskFinished));
    },
    onTaskFailed: (executionId, stage, error) => findAttempt(executionId)?.handleTaskFailure(stage, unpackError(error)),
    submitSubtaskInput: (executionId, nodeId, event) =>
      findAttempt(executionId)?.subtaskServices.get(nodeId)?.submitInput(event) ?? false,
    readSubtaskResults: (executionId, nodeId) =>
      findAttempt(executionId)?.subtaskServices.get(nodeId)?.readResults() ?? 'end',
    updatePermits: (nodeId, message) => getComponents().callCoordinator?.onLimiterMessage(slot, nodeId, message),
    reportOutcomes: (nodeId, outcomes, startedCount, updates) =>
      getComponents()
        .callCoordinator?.subtaskGroups.get(nodeId)
        ?.handleReport(slot, { outcomes: deserializeList(outcomes), startedCount, updates }),
    onUnresponsiveCall: (unresponsiveCall) =>
      getComponents().regionScheduler?.workerRecovery.onUnresponsiveCall(slot.worker, unresponsiveCall),
  };
}
