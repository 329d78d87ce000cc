import { isObservable, type Observable } from 'rxjs';
import type { SettingValues } from '../src/base/settings/settings.ts';
import {
  getParamType,
  inspectParams,
  type ParamDeclarations,
  type Params,
  parseParams,
} from '../src/connectors/params.ts';
import { createResultsNode } from '../src/connectors/results.ts';
import { JOB, type Program, type RunInfo } from '../src/plan/job.ts';
import { checkArgument, checkFunction, checkOptions } from './checks.ts';
import { NODE } from './flow.ts';
import { from } from './sources.ts';

type Flows = Observable<unknown> | readonly Observable<unknown>[];

export interface JobDefinition<P extends ParamDeclarations, F extends Flows> {
  name: string;
  params?: P;
  settings?: SettingValues;
  /** Called by every executor, so it must build the same plan on each call. */
  flow(params: Params<P>, run: RunInfo): F;
}

export type Job<P extends ParamDeclarations = ParamDeclarations, F extends Flows = Flows> = JobDefinition<P, F> & {
  readonly [JOB]: Program;
};

function checkDeclarations(declarations: ParamDeclarations): void {
  for (const [name, declaration] of Object.entries(declarations)) {
    checkArgument(
      getParamType(declaration) !== undefined,
      `The param ${name}`,
      declaration,
      'String, Number, Boolean, BigInt or Date, or a default of one of those types',
    );
  }
}

export function job<P extends ParamDeclarations = Record<never, never>, F extends Flows = Flows>(
  definition: JobDefinition<P, F>,
): Job<P, F> {
  checkOptions(definition, ['name', 'params', 'settings', 'flow'], 'job');
  const { name, params = {} as P, settings = {}, flow } = definition;
  checkArgument(typeof name === 'string' && name !== '', "The job's name", name, 'a non-empty string');
  checkFunction(flow, "The job's flow");
  checkDeclarations(params);
  const buildNodes: Program['buildNodes'] = (providedParams, run, format) => {
    const flowResult = flow(parseParams(params, providedParams), run);
    const flows = [flowResult].flat() as Observable<unknown>[];
    checkArgument(
      flows.length > 0 && flows.every(isObservable),
      'The return value of flow()',
      flowResult,
      'a Flow or an array of them, and not a promise',
    );
    return [...new Set(flows)].map((outputFlow) => createResultsNode(from(outputFlow)[NODE], format));
  };
  return {
    ...definition,
    [JOB]: { name, settings, buildNodes, inspectParams: (providedParams) => inspectParams(params, providedParams) },
  };
}
