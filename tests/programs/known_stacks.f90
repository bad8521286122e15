! A module's procedure with an OpenMP loop, which works for about a second.
module physics
contains
  subroutine advance(field)
    real(8) :: field(:)
    integer :: i
    !$omp parallel do
    do i = 1, size(field)
      field(i) = sqrt(field(i) + 1) / (field(i) + 2) ! advancing line
    end do
  end subroutine
end module

program model
  use physics
  use omp_lib
  real(8) :: field(400000) = 1, begin
  begin = omp_get_wtime()
  do while (omp_get_wtime() < begin + 1.2)
    call advance(field)
  end do
end program
