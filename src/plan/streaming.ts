/** Selects a plan's execution mode, and rejects plans that are invalid in that mode. */
import { MillraceError } from '../base/errors/errors.ts';
import type { Settings } from '../base/settings/settings.ts';
import type { NamedNode } from './checkpoint.ts';
import { collectNodes, getInputs, type PlanNode } from './node.ts';

export type ExecutionMode = 'batch' | 'streaming' | 'checkpointed';

const DISABLE_CHECKPOINTS_HINT = 'Or run without checkpoints, with checkpoint.interval=none.';

/** Returns the nodes that feed the right side of a join. They are recomputed on recovery, not checkpointed. */
export const collectTableNodes = (terminalNodes: readonly PlanNode[]): Set<PlanNode> =>
  new Set(collectNodes(collectNodes(terminalNodes).flatMap((node) => (node.kind === 'join' ? [node.side] : []))));

function collectStreamNodes(terminalNodes: readonly PlanNode[]): PlanNode[] {
  const reachable = new Set(terminalNodes);
  for (const node of reachable)
    for (const input of node.kind === 'join' ? [node.input] : getInputs(node)) reachable.add(input);
  return collectNodes(terminalNodes).filter((node) => reachable.has(node));
}

/** Maps each node with unbounded output to an unbounded source upstream of it. */
function findUnboundedSources(terminalNodes: readonly PlanNode[]): Map<PlanNode, PlanNode> {
  const unboundedSources = new Map<PlanNode, PlanNode>();
  for (const node of collectNodes(terminalNodes)) {
    const isUnbounded = node.kind === 'source' && node.source.isUnbounded;
    const source = isUnbounded
      ? node
      : getInputs(node)
          .map((input) => unboundedSources.get(input))
          .find(Boolean);
    if (source && !(node.kind === 'operator' && node.mayEnd)) unboundedSources.set(node, source);
  }
  return unboundedSources;
}

function throwJobError(message: string, hint: string): never {
  throw new MillraceError('BAD_JOB', message, { hint });
}

function checkUnboundedInputs(terminalNodes: readonly PlanNode[], mode: ExecutionMode): void {
  const unboundedSources = findUnboundedSources(terminalNodes);
  for (const node of collectNodes(terminalNodes)) {
    if (node.kind !== 'operator' && node.kind !== 'join') continue;
    const unboundedSideSource = node.kind === 'join' && unboundedSources.get(node.side);
    if (unboundedSideSource)
      throwJobError(
        `The right side of ${node.name} must be bounded, but ${unboundedSideSource.name} is unbounded.`,
        'Put the stream on the left, and a bounded table on the right.',
      );
    const source = unboundedSources.get(node.input);
    if (source && node.unboundedInputHint)
      throwJobError(`${node.name} would never emit, because ${source.name} is unbounded.`, node.unboundedInputHint);
    if (source && node.kind === 'operator' && node.sink && mode !== 'checkpointed') {
      throwJobError(
        `${node.name} would never commit: ${source.name} is unbounded, and the run takes no checkpoints.`,
        'Set checkpoint.interval to a duration, and use only replayable sources.',
      );
    }
  }
}

function checkRestorable(terminalNodes: readonly PlanNode[]): void {
  const tableNodes = collectTableNodes(terminalNodes);
  for (const node of collectStreamNodes(terminalNodes)) {
    if (tableNodes.has(node))
      throwJobError(
        `${node.name} feeds both a stream and the right side of a join.`,
        `Create a separate Flow for each input. ${DISABLE_CHECKPOINTS_HINT}`,
      );
    const blocker = 'getCheckpointBlocker' in node && node.getCheckpointBlocker?.();
    if (blocker)
      throwJobError(
        `${blocker.subject} cannot be restored from a checkpoint.`,
        `${blocker.hint} ${DISABLE_CHECKPOINTS_HINT}`,
      );
  }
  for (const node of tableNodes) {
    if (node.kind === 'source' && !node.source.isReplayable)
      throwJobError(
        `The right side of a join is rebuilt on each recovery, and ${node.name} is not replayable.`,
        `Read the right side from a file, an array, once() or source(). ${DISABLE_CHECKPOINTS_HINT}`,
      );
    if ('sink' in node || 'createRunner' in node)
      throwJobError(
        `${node.name} is on the right side of a join, which is rebuilt on each recovery.`,
        `Move ${node.name} to a separate job. ${DISABLE_CHECKPOINTS_HINT}`,
      );
  }
}

export function resolveExecutionMode(terminalNodes: readonly PlanNode[], settings: Settings): ExecutionMode {
  const sources = collectStreamNodes(terminalNodes).flatMap((node) => (node.kind === 'source' ? [node.source] : []));
  const isStreaming = settings['execution.mode'] === 'streaming' || sources.some(({ isUnbounded }) => isUnbounded);
  const canCheckpoint = settings['checkpoint.interval'] !== null && sources.every(({ isReplayable }) => isReplayable);
  const mode = !isStreaming ? 'batch' : canCheckpoint ? 'checkpointed' : 'streaming';
  checkUnboundedInputs(terminalNodes, mode);
  if (mode === 'checkpointed') checkRestorable(terminalNodes);
  return mode;
}

export function getNamedNodes(terminalNodes: readonly PlanNode[]): NamedNode[] {
  const nodes = collectNodes(terminalNodes);
  const countsByKind = new Map<string, number>();
  return collectStreamNodes(terminalNodes).flatMap((node) => {
    const state = 'state' in node ? node.state : undefined;
    const role = node.kind === 'source' ? 'source' : 'sink' in node ? 'sink' : state && 'state';
    if (!role) return [];
    const kind = state?.kind ?? (node.name || 'once');
    countsByKind.set(kind, (countsByKind.get(kind) ?? 0) + 1);
    return [
      {
        nodeId: nodes.indexOf(node),
        role,
        name: `${kind} #${countsByKind.get(kind)}`,
        signature: state?.signature ?? '',
      },
    ];
  });
}

/** Returns the names of the ingest streams that the job reads. Throws if a name is duplicated. */
export function getIngestEndpoints(terminalNodes: readonly PlanNode[]): string[] {
  const names = collectNodes(terminalNodes).flatMap((node) => (node.kind === 'source' && node.source.endpoint) || []);
  const duplicateName = names.find((name, i) => names.indexOf(name) < i);
  if (duplicateName === undefined) return names;
  throw new MillraceError(
    'BAD_JOB',
    `The job calls fromHttp('${duplicateName}') twice, and a stream has only one reader.`,
    {
      hint: 'Call fromHttp once, and reuse the returned Flow.',
    },
  );
}
