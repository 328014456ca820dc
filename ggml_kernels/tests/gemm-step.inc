static const bool gemm_step_cases_added = add_patch_cases([](test_case_list & cases) {
    add_gemm_cases(cases, "GEMM_STEP", "GEMM_STEP_FAULT", {5, 8, 16, 17, 32, 43, 64});
});
