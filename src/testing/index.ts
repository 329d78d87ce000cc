export { type CheckOptions, checkPipeline } from './check-pipeline.ts';
export { type CollectOptions, collect } from './collect.ts';
export type { Faults } from './faulty-transport.ts';
