static const bool gemm_prompt_cases_added = add_patch_cases([](test_case_list & cases) {
    add_gemm_cases(cases, "GEMM_PROMPT", "GEMM_PROMPT_FAULT", {65, 128, 129, 77, 300});
});
