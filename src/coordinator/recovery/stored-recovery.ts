/** The coordinator's recovery state in a stored run, and its versioned serialization. */
import { deserialize, serialize } from 'node:v8';
import { MillraceError } from '../../base/errors/errors.ts';
import type { SpoolFile } from '../../exchange/spool-writer.ts';
import type { ExecutionPlan } from '../../protocol/rpc.ts';
import type { RunStore, StoredRun } from '../../store/run-store.ts';
import type { StreamRecord } from './checkpoint-files.ts';

export interface SinkState extends Pick<ExecutionPlan, 'tickets' | 'abortable'> {
  /** The committable from each sink's `prepare`, by node id. Set once the run has decided to commit. */
  prepared?: Record<number, unknown>;
}

export interface SpoolProgress {
  parallelism: number;
  /** A digest of everything that determines task output, except the job's code. */
  digest: string;
  /** Keyed by `edge.task`. */
  files: Record<string, SpoolFile>;
  /** Values shared between an operator's tasks, such as the samples for a sort's ranges, by node id. */
  shares: Record<number, unknown[]>;
}

/** The state, other than the journal, that the next run attempt needs. */
export interface RecoveryState {
  spool?: SpoolProgress;
  sinks?: SinkState;
  stream?: StreamRecord;
  /** For a rerun: the id of the run that created the subtasks, whose idempotency keys are reused. */
  firstRunId?: string;
  /** The id of the successor run that reruns this run's subtasks. */
  rerunIn?: string;
}

const RECOVERY_VERSION = 1;

export const serializeRecovery = (state: RecoveryState): Buffer => serialize({ version: RECOVERY_VERSION, ...state });

export function deserializeRecovery({ id, recovery }: StoredRun): RecoveryState {
  const { version = RECOVERY_VERSION, ...state } = recovery ? deserialize(recovery) : {};
  if (version === RECOVERY_VERSION) return state;
  throw new MillraceError(
    'CANNOT_RECOVER',
    `The run ${id} was stored by a newer Millrace version, in format ${version}. Expected format ${RECOVERY_VERSION}.`,
    {
      hint: 'Upgrade Millrace, or start a new run.',
    },
  );
}

export const isCheckpointed = (storedRun: StoredRun): boolean => deserializeRecovery(storedRun).stream !== undefined;

/** Creates the run `id` with the subtasks of `storedRun`, but without its stage or sink state. */
export function forkRun(store: RunStore, storedRun: StoredRun, id: string): Promise<void> {
  const recovery = deserializeRecovery(storedRun);
  return store.forkRun(
    { ...storedRun, recovery: serializeRecovery({ ...recovery, rerunIn: id }) },
    { id, recovery: serializeRecovery({ firstRunId: recovery.firstRunId ?? storedRun.id }) },
  );
}

export const getSuccessorRunId = (storedRun: StoredRun): string | undefined => deserializeRecovery(storedRun).rerunIn;
