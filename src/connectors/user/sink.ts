/**
 * User-defined sink. The result of `prepare` is the task's commit message, so any process can commit it. If `prepare`
 * returns `undefined`, the writer is retained for `commit`, so a non-parallel writer runs on the driver's thread.
 */

import { waitWithTimeout } from '../../base/async/timer.ts';
import { getErrorMessage, MillraceError } from '../../base/errors/errors.ts';
import { createRandomId } from '../../files/temp-directory.ts';
import { describeField, findUnportable } from '../../page/portable.ts';
import type { CommitContext, OperatorNode, PlanNode, Sink } from '../../plan/node.ts';
import type { RunServices } from '../../plan/operator.ts';
import { type AsyncWriter, AsyncWriterOperator } from '../async-writer.ts';

/** The data needed to create a callback's `ctx` in any process. */
export type CallerInfo = Pick<RunServices, 'attempt' | 'epoch' | 'worker'> & { idempotencyKey: string };

export interface UserSink<C> {
  parallel?: boolean;
  open(ctx: C): unknown;
  write(writer: unknown, records: unknown[], ctx: C): unknown;
  prepare?(writer: unknown, ctx: C): unknown;
  commit?(staged: unknown, ctx: C): unknown;
  abort?(staged: unknown, ctx: C): unknown;
}

type ContextFactory<C> = (caller: CallerInfo) => { ctx: C; abort(): void };

interface UserCommitMessage {
  caller: CallerInfo;
  prepared: unknown;
}

/** How long `abort` waits for a pending call after its signal has been aborted. */
const CALL_ABORT_TIMEOUT_MS = 500;

function assertPortablePrepared(prepared: unknown): void {
  const violation = findUnportable(prepared);
  if (!violation) return;
  const fieldPrefix = violation.path.length > 0 ? `${describeField(violation.path)} as ` : '';
  throw new MillraceError(
    'BAD_VALUE',
    `sink's prepare returned ${fieldPrefix}${violation.description}, which is not plain data.`,
    {
      hint: 'Return the data that commit needs, such as a name or an id. If prepare returns undefined, commit receives the writer.',
    },
  );
}

class UserSinkAdapter<C> implements Sink<string, UserCommitMessage, UserCommitMessage[]> {
  readonly target = `sink ${createRandomId()}`;
  readonly runsOnDriver: boolean;
  /** Writers awaiting `commit`, keyed by write handle. */
  private readonly retainedWriters = new Map<string, unknown>();
  private pendingAborts: Promise<unknown> | undefined;

  constructor(
    private readonly definition: UserSink<C>,
    private readonly createContext: ContextFactory<C>,
  ) {
    this.runsOnDriver = !definition.parallel;
  }

  open(): string {
    return crypto.randomUUID();
  }

  async prepare(
    writeHandle: string,
    commitMessages: UserCommitMessage[],
    commitContext?: CommitContext,
  ): Promise<UserCommitMessage[]> {
    if (!this.definition.commit || commitMessages.length === 0) return commitMessages;
    this.getStagedValue(writeHandle, commitMessages[0]);
    if (!commitContext || !this.retainedWriters.has(writeHandle)) return commitMessages;
    // Commit now: a crash after the checkpoint would lose a retained writer's records; one before only duplicates them.
    await this.commit(writeHandle, commitMessages);
    return [];
  }

  async commit(writeHandle: string, commitMessages: UserCommitMessage[]): Promise<void> {
    if (this.definition.commit && commitMessages.length > 0) {
      const staged = commitMessages.map((commitMessage) => this.getStagedValue(writeHandle, commitMessage));
      const { ctx } = this.createContext({ ...commitMessages[0].caller, worker: 0, idempotencyKey: writeHandle });
      await this.definition.commit(this.definition.parallel ? staged : staged[0], ctx);
    }
    this.retainedWriters.delete(writeHandle);
  }

  async abort(writeHandle: string, commitMessages: UserCommitMessage[]): Promise<void> {
    const aborts = commitMessages.flatMap(({ caller, prepared }) => {
      const hasStagedValue = prepared !== undefined || this.retainedWriters.has(writeHandle);
      return hasStagedValue ? this.abortStagedValue(this.retainedWriters.get(writeHandle) ?? prepared, caller) : [];
    });
    this.retainedWriters.delete(writeHandle);
    await Promise.all([this.pendingAborts, ...aborts]);
  }

  createWriter(run: RunServices, task: number): AsyncWriter<unknown> {
    const { definition } = this;
    const writeHandle = run.writeHandle as string;
    const idempotencyKey = definition.parallel ? `${writeHandle}-${task}` : writeHandle;
    const caller = { attempt: run.attempt, epoch: run.epoch, worker: run.worker, idempotencyKey };
    const { ctx, abort } = this.createContext(caller);
    let opened: { writer: unknown } | undefined;
    let prepared: unknown;
    let isAborted = false;
    const abortWriter = async (idle: Promise<void>) => {
      isAborted = true;
      abort();
      await (opened ? waitWithTimeout(idle, CALL_ABORT_TIMEOUT_MS) : idle);
      this.retainedWriters.delete(writeHandle);
      if (opened) await this.abortStagedValue(prepared === undefined ? opened.writer : prepared, caller);
    };
    return {
      async open() {
        opened = { writer: await definition.open(ctx) };
      },
      write: (records) => definition.write(opened?.writer, records, ctx),
      finish: async (): Promise<UserCommitMessage> => {
        const result = await definition.prepare?.(opened?.writer, ctx);
        assertPortablePrepared(result);
        prepared = result;
        if (prepared === undefined && !definition.parallel && !isAborted)
          this.retainedWriters.set(writeHandle, opened?.writer);
        return { caller, prepared };
      },
      abort: async (idle) => {
        this.pendingAborts = Promise.all([this.pendingAborts, abortWriter(idle)]).then(() => {});
        await this.pendingAborts;
      },
    };
  }

  private getStagedValue(writeHandle: string, { prepared }: UserCommitMessage): unknown {
    if (prepared !== undefined || this.definition.parallel) return prepared;
    if (this.retainedWriters.has(writeHandle)) return this.retainedWriters.get(writeHandle);
    throw new MillraceError(
      'CANNOT_RECOVER',
      "The worker that owned the sink's writer was lost before the commit completed.",
      {
        hint: "Check the sink's output. To let another worker retry the commit, return plain data from prepare.",
      },
    );
  }

  private async abortStagedValue(staged: unknown, caller: CallerInfo): Promise<void> {
    try {
      await this.definition.abort?.(staged, this.createContext(caller).ctx);
    } catch (error) {
      console.error(`sink's abort threw: ${getErrorMessage(error)}`);
    }
  }
}

export function createUserSinkNode<C>(
  input: PlanNode,
  definition: UserSink<C>,
  createContext: ContextFactory<C>,
): OperatorNode {
  const sink = new UserSinkAdapter(definition, createContext);
  return {
    kind: 'operator',
    name: 'sink',
    input,
    order: 'unspecified',
    exchange: definition.parallel ? undefined : { route: 'gather', needsOrder: true },
    sink,
    createOperator: (context) => new AsyncWriterOperator(sink.createWriter(context.run, context.taskIndex), context),
  };
}
